//! Cuts the text into tokens, and reads the smallest forms.

use super::syntax::Literal;
use crate::fault::{Fault, Result};

/// A cursor on the next token. A token is its text, and is empty at the end.
pub(super) struct Tokens<'a> {
    next: &'a str,
    rest: &'a str,
    line: u32,
}

fn is_in_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '$'
}

impl<'a> Tokens<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        let mut tokens = Self { next: "", rest: text.trim_start_matches('\u{feff}'), line: 1 };
        tokens.take();
        tokens
    }

    pub(super) fn peek(&self) -> &'a str {
        self.next
    }

    /// The line of the next token.
    pub(super) fn line(&self) -> u32 {
        self.line
    }

    pub(super) fn take(&mut self) -> &'a str {
        self.skip_blanks();
        let (token, rest) = self.rest.split_at(token_length(self.rest));
        self.rest = rest;
        std::mem::replace(&mut self.next, token)
    }

    fn skip_blanks(&mut self) {
        loop {
            let text = self.rest;
            let length = match text.as_bytes() {
                [b'/', b'/', ..] => text.find('\n').unwrap_or(text.len()),
                [b'/', b'*', ..] => text[2..].find("*/").map_or(text.len(), |at| at + 4),
                [blank, ..] if blank.is_ascii_whitespace() => text.len() - text.trim_ascii_start().len(),
                _ => return,
            };
            let lines = text[..length].bytes().filter(|&byte| byte == b'\n').count();
            self.line = self.line.saturating_add(lines as u32);
            self.rest = &text[length..];
        }
    }

    pub(super) fn eat(&mut self, token: &str) -> bool {
        let found = self.next == token;
        if found {
            self.take();
        }
        found
    }

    pub(super) fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    pub(super) fn expected(&self, what: &str) -> Box<Fault> {
        let found = if self.next.is_empty() { "the end".into() } else { format!("`{:.40}`", self.next) };
        Fault::invalid(format!("expected {what}, and found {found}")).at_line(self.line)
    }

    /// For the directives that have no semicolon.
    pub(super) fn skip_line(&mut self) {
        let line = self.line;
        while self.line == line && !self.take().is_empty() {}
    }

    pub(super) fn skip_past(&mut self, end: &str) -> Result<()> {
        while self.next != end && !self.take().is_empty() {}
        self.expect(end)
    }

    /// The next token without its dot, if it is one like `.global`.
    pub(super) fn peek_directive(&self) -> Option<&'a str> {
        self.next.strip_prefix('.')
    }

    pub(super) fn at_name(&self) -> bool {
        self.next.starts_with(|c: char| c == '%' || (is_in_word(c) && !c.is_ascii_digit()))
    }

    pub(super) fn name(&mut self) -> Result<&'a str> {
        if self.at_name() { Ok(self.take()) } else { Err(self.expected("a name")) }
    }

    /// A name with all that follows it after dots, such as `%tid.x` or `add.rn.f32`.
    pub(super) fn dotted_name(&mut self) -> Result<String> {
        let mut name = self.name()?.to_owned();
        while self.peek_directive().is_some() {
            name += self.take();
        }
        Ok(name)
    }

    pub(super) fn literal(&mut self) -> Result<Literal> {
        let negative = self.eat("-");
        let literal = read_literal(self.next).ok_or_else(|| self.expected("a number"))?;
        self.take();
        Ok(match literal {
            _ if !negative => literal,
            Literal::Integer(value) => Literal::Integer(value.wrapping_neg()),
            Literal::Single(bits) => Literal::Single(bits ^ (1 << 31)),
            Literal::Double(value) => Literal::Double(-value),
        })
    }

    pub(super) fn integer<T: TryFrom<u64>>(&mut self) -> Result<T> {
        let line = self.line;
        let value = if let Literal::Integer(value) = self.literal()? { value.try_into().ok() } else { None };
        value.ok_or_else(|| Fault::invalid("this number is no integer, or is too large").at_line(line))
    }
}

fn token_length(text: &str) -> usize {
    let end_of =
        |from: usize, is_in: fn(char) -> bool| text[from..].find(|c| !is_in(c)).map_or(text.len(), |at| from + at);
    match text.chars().next() {
        None => 0,
        Some('"') => text[1..].find('"').map_or(text.len(), |at| at + 2),
        Some('.') => end_of(1, |c| is_in_word(c) || c == ':'),
        Some('0'..='9') => {
            let end = end_of(1, |c| is_in_word(c) || c == '.');
            let is_decimal = text[..end - 1].bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
            let exponent_has_sign = text[..end].ends_with(['e', 'E']) && text[end..].starts_with(['+', '-']);
            if is_decimal && exponent_has_sign { end_of(end + 1, is_in_word) } else { end }
        }
        Some(c) if c == '%' || is_in_word(c) => end_of(1, is_in_word),
        Some(c) => c.len_utf8(),
    }
}

fn read_literal(token: &str) -> Option<Literal> {
    let integer = |digits: &str, radix| u64::from_str_radix(digits.trim_end_matches('U'), radix).ok();
    Some(match token.as_bytes() {
        [b'0', b'f' | b'F', ..] if token.len() == 10 => Literal::Single(u32::from_str_radix(&token[2..], 16).ok()?),
        [b'0', b'd' | b'D', ..] if token.len() == 18 => Literal::Double(f64::from_bits(integer(&token[2..], 16)?)),
        [b'0', b'x' | b'X', ..] => Literal::Integer(integer(&token[2..], 16)?),
        [b'0', b'b' | b'B', ..] => Literal::Integer(integer(&token[2..], 2)?),
        [b'0'..=b'9', ..] if token.contains(['.', 'e', 'E']) => Literal::Double(token.parse().ok()?),
        [b'0', ..] => Literal::Integer(integer(token, 8)?),
        _ => Literal::Integer(integer(token, 10)?),
    })
}
