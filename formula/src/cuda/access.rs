//! The loads and stores of the elements that one thread holds.

use super::plan::Layout;
use super::text::{Kind, Register, Text, compute, emit};

/// Which columns of a row a thread holds, and which of them exist.
pub struct Columns {
    layout: Layout,
    /// That of its first element. It is negative before the start of a shifted row.
    pub first: Register,
    width: Register,
    /// The row exists.
    pub is_active: Register,
    /// For each pack, whether all of it exists.
    is_whole: Vec<Register>,
    /// For each element, whether it exists.
    pub exists: Vec<Register>,
    /// If packs are ragged: for each element, whether it exists in a pack that is not whole.
    is_loose: Vec<Register>,
}

#[derive(Clone, Copy)]
pub enum Space {
    Global,
    Shared,
}

impl Space {
    fn load(self) -> &'static str {
        match self {
            Self::Global => "ld.global.nc",
            Self::Shared => "ld.shared",
        }
    }

    fn store(self) -> &'static str {
        match self {
            Self::Global => "st.global",
            Self::Shared => "st.shared",
        }
    }
}

/// A row in memory.
#[derive(Clone, Copy)]
pub struct Row {
    pub space: Space,
    pub address: Register,
    /// The bytes from one column to the next, if the layout has no packs.
    pub step: Option<Register>,
    /// Of an element.
    pub size: usize,
}

impl Row {
    /// An instruction moves 16 bytes. The sums of 16-bit elements are wider than those, so a pack of them takes two.
    fn words_at_once(&self) -> usize {
        16 / self.size.max(4)
    }
}

impl Columns {
    /// None exists unless `is_active`.
    pub fn new(text: &mut Text, layout: Layout, first: Register, width: Register, is_active: Register) -> Self {
        let mut columns =
            Self { layout, first, width, is_active, is_whole: Vec::new(), exists: Vec::new(), is_loose: Vec::new() };
        let test = |text: &mut Text, element: usize| {
            let column = compute!(text, Kind::B64, "add.s64", "{first}, {}", distance(&layout, element));
            // Without a sign, a negative column is too large as well.
            let is_within = compute!(text, Kind::Predicate, "setp.lt.u64", "{column}, {width}");
            compute!(text, Kind::Predicate, "and.pred", "{is_within}, {is_active}")
        };
        for start in (0..layout.packs).map(|pack| pack * layout.pack) {
            if !layout.is_ragged {
                let is_whole = test(text, start);
                columns.is_whole.push(is_whole);
                columns.exists.extend(vec![is_whole; layout.pack]);
                continue;
            }
            let exists: Vec<_> = (start..start + layout.pack).map(|element| test(text, element)).collect();
            let is_whole = compute!(text, Kind::Predicate, "and.pred", "{}, {}", exists[0], exists[layout.pack - 1]);
            columns
                .is_loose
                .extend(exists.iter().map(|it| compute!(text, Kind::Predicate, "xor.pred", "{it}, {is_whole}")));
            columns.is_whole.push(is_whole);
            columns.exists.extend(exists);
        }
        columns
    }

    /// The thread's columns in another segment of the row.
    pub fn moved_to(&self, text: &mut Text, first: Register) -> Self {
        Self::new(text, self.layout, first, self.width, self.is_active)
    }

    /// The address of each pack.
    fn addresses(&self, text: &mut Text, row: Row) -> Vec<Register> {
        let step = row.step.map_or_else(|| row.size.to_string(), |step| step.to_string());
        let first = compute!(text, Kind::B64, "mad.lo.s64", "{}, {step}, {}", self.first, row.address);
        let address = |pack| {
            let distance = compute!(text, Kind::B64, "mov.b64", "{}", distance(&self.layout, pack * self.layout.pack));
            compute!(text, Kind::B64, "mad.lo.s64", "{distance}, {step}, {first}")
        };
        (0..self.layout.packs).map(address).collect()
    }

    /// An element that does not exist is zero.
    pub fn load(&self, text: &mut Text, row: Row) -> Vec<Register> {
        let kind = Kind::of_size(row.size);
        let bits = kind.name();
        let load = row.space.load();
        let mut elements = Vec::new();
        for (address, is_whole) in self.addresses(text, row).into_iter().zip(&self.is_whole) {
            let start = elements.len();
            if self.layout.pack == 1 {
                let element = zero(text, kind);
                emit!(text, "@{is_whole} {load}.{bits} {element}, [{address}]");
                elements.push(element);
                continue;
            }
            let word = if kind == Kind::B16 { Kind::B32 } else { kind };
            let words: Vec<_> = (0..self.layout.pack * row.size / row.size.max(4)).map(|_| zero(text, word)).collect();
            for (at, words) in words.chunks(row.words_at_once()).enumerate() {
                let count = words.len();
                emit!(text, "@{is_whole} {load}.v{count}.{} {}, [{address}+{}]", word.name(), vector(words), 16 * at);
            }
            for word in words {
                if kind == Kind::B16 {
                    let halves = [(); 2].map(|()| text.register(kind));
                    emit!(text, "mov.b32 {}, {word}", vector(&halves));
                    elements.extend(halves);
                } else {
                    elements.push(word);
                }
            }
            for (at, (element, is_loose)) in elements.iter().zip(&self.is_loose).skip(start).enumerate() {
                emit!(text, "@{is_loose} {load}.{bits} {element}, [{address}+{}]", at * row.size);
            }
        }
        elements
    }

    pub fn store(&self, text: &mut Text, row: Row, elements: &[Register]) {
        let kind = Kind::of_size(row.size);
        let bits = kind.name();
        let store = row.space.store();
        for (number, address) in self.addresses(text, row).into_iter().enumerate() {
            let is_whole = self.is_whole[number];
            let start = number * self.layout.pack;
            let pack = &elements[start..start + self.layout.pack];
            if let [element] = pack {
                emit!(text, "@{is_whole} {store}.{bits} [{address}], {element}");
                continue;
            }
            let (word, words) = match kind {
                Kind::B16 => {
                    let join = |pair| compute!(text, Kind::B32, "mov.b32", "{}", vector(pair));
                    (Kind::B32, pack.chunks(2).map(join).collect())
                }
                _ => (kind, pack.to_vec()),
            };
            for (at, words) in words.chunks(row.words_at_once()).enumerate() {
                let count = words.len();
                emit!(text, "@{is_whole} {store}.v{count}.{} [{address}+{}], {}", word.name(), 16 * at, vector(words));
            }
            for (at, (element, is_loose)) in pack.iter().zip(self.is_loose.iter().skip(start)).enumerate() {
                emit!(text, "@{is_loose} {store}.{bits} [{address}+{}], {element}", at * row.size);
            }
        }
    }
}

/// How many columns one of a thread's elements is from its first. The packs of a team's threads lie side by side.
fn distance(layout: &Layout, element: usize) -> usize {
    element / layout.pack * layout.team * layout.pack + element % layout.pack
}

fn zero(text: &mut Text, kind: Kind) -> Register {
    let bits = kind.name();
    text.compute(kind, format_args!("mov.{bits}"), format_args!("0"))
}

/// Zero, unless `condition` holds.
pub fn load_one(text: &mut Text, kind: Kind, address: Register, condition: Register) -> Register {
    let element = zero(text, kind);
    emit!(text, "@{condition} ld.global.nc.{} {element}, [{address}]", kind.name());
    element
}

fn vector(registers: &[Register]) -> String {
    format!("{{{}}}", registers.iter().map(Register::to_string).collect::<Vec<_>>().join(", "))
}
