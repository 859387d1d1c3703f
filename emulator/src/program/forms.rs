//! Which modifiers go together. Only a form that `forms.txt` lists is decoded, so no meaning is made up for another.

use std::collections::HashMap;
use std::sync::LazyLock;

use crate::fault::{Fault, Result};
use crate::ptx::Type;

/// One modifier of a form.
#[derive(Clone)]
struct Choice {
    names: Vec<&'static str>,
    is_optional: bool,
}

type Form = Vec<Choice>;

/// By the instruction's name.
static FORMS: LazyLock<HashMap<&str, Vec<Form>>> = LazyLock::new(|| read(include_str!("forms.txt")));

fn read(text: &'static str) -> HashMap<&'static str, Vec<Form>> {
    let mut lists: HashMap<&str, Vec<&str>> = HashMap::new();
    let mut forms: HashMap<_, Vec<Form>> = HashMap::new();
    for line in text.lines().filter(|line| !line.starts_with('#')) {
        let choice = |word: &'static str| {
            let names = word.trim_matches(['{', '}']).split('|');
            let names = names.flat_map(|name| lists.get(name).cloned().unwrap_or_else(|| vec![name]));
            Choice { names: names.collect(), is_optional: word.starts_with('{') }
        };
        if let Some((name, list)) = line.split_once(" = ") {
            lists.insert(name, choice(list).names);
        } else if let [instructions, modifiers @ ..] = &line.split_whitespace().map(choice).collect::<Form>()[..] {
            for &name in &instructions.names {
                forms.entry(name).or_default().push(modifiers.to_vec());
            }
        }
    }
    forms
}

fn has_form(modifiers: &[&str], form: &Form) -> bool {
    let is_type = |name: &&str| Type::named(name).is_some() || matches!(*name, "u4" | "s4");
    let mut left = modifiers.to_vec();
    for choice in form {
        match left.iter().position(|name| choice.names.contains(name)) {
            Some(at) if is_type(&left[at]) && left[..at].iter().any(is_type) => return false,
            Some(at) => _ = left.remove(at),
            None if choice.is_optional => {}
            None => return false,
        }
    }
    left.is_empty()
}

/// `opcode` has its modifiers, as in `ld.global.f32`.
pub(super) fn check(opcode: &str) -> Result<()> {
    let words: Vec<_> = opcode.split('.').collect();
    match FORMS.get(words[0]) {
        Some(forms) if forms.iter().any(|form| has_form(&words[1..], form)) => Ok(()),
        Some(_) => Err(Fault::unsupported(format!("the instruction `{opcode}`, which may not be valid PTX"))),
        None => Err(Fault::unsupported(format!("the instruction `{opcode}`"))),
    }
}
