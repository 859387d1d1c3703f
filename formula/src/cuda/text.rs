//! Writes PTX: registers, instructions, and arithmetic in the type that a formula computes in.

use std::fmt::{self, Write};

use opdock_sdk::DType;

use super::words::Word;
use crate::graph::Op;

/// CUDA's own `exp`, `log` and the like, as device functions.
const MATH: &str = include_str!("../../cuda/math.ptx");

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Predicate,
    B16,
    B32,
    B64,
}

impl Kind {
    const ALL: [Self; 4] = [Self::Predicate, Self::B16, Self::B32, Self::B64];

    pub fn of_size(bytes: usize) -> Self {
        match bytes {
            2 => Self::B16,
            4 => Self::B32,
            _ => Self::B64,
        }
    }

    pub fn name(self) -> &'static str {
        ["pred", "b16", "b32", "b64"][self as usize]
    }

    /// None of those that the math library has.
    fn prefix(self) -> &'static str {
        ["%q", "%h", "%w", "%d"][self as usize]
    }
}

#[derive(Clone, Copy)]
pub struct Register(Kind, usize);

impl fmt::Display for Register {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.0.prefix(), self.1)
    }
}

/// Adds an instruction.
macro_rules! emit {
    ($text:expr, $($instruction:tt)+) => {
        $text.instruction(format_args!($($instruction)+))
    };
}

/// Adds an instruction whose first operand is a new register of this kind, and gives that register.
macro_rules! compute {
    ($text:expr, $kind:expr, $opcode:literal, $($operands:tt)+) => {
        $text.compute($kind, format_args!($opcode), format_args!($($operands)+))
    };
}

pub(super) use {compute, emit};

/// The body of one kernel.
pub struct Text {
    body: String,
    registers: [usize; 4],
    labels: usize,
    /// Those that it has read from its parameter.
    pub words: Vec<Word>,
    /// Of the tensors.
    pub dtype: DType,
    /// What is computed in: `f32` or `f64`.
    pub float: &'static str,
    pub kind: Kind,
    pub calls_math: bool,
}

impl Text {
    pub fn new(dtype: DType) -> Self {
        let (float, kind) = if dtype == DType::F64 { ("f64", Kind::B64) } else { ("f32", Kind::B32) };
        Self {
            body: String::new(),
            registers: [0; 4],
            labels: 0,
            words: Vec::new(),
            dtype,
            float,
            kind,
            calls_math: false,
        }
    }

    /// The bytes of a computed value.
    pub fn float_size(&self) -> usize {
        self.dtype.size().max(4)
    }

    pub fn register(&mut self, kind: Kind) -> Register {
        self.registers[kind as usize] += 1;
        Register(kind, self.registers[kind as usize] - 1)
    }

    pub fn instruction(&mut self, instruction: fmt::Arguments) {
        writeln!(self.body, "\t{instruction};").expect("a string takes any text");
    }

    pub fn compute(&mut self, kind: Kind, opcode: fmt::Arguments, operands: fmt::Arguments) -> Register {
        let result = self.register(kind);
        emit!(self, "{opcode} {result}, {operands}");
        result
    }

    pub fn label(&mut self, name: &str) {
        self.body += &format!("{name}:\n");
    }

    /// Labels the next instruction.
    pub fn new_label(&mut self) -> String {
        self.labels += 1;
        let name = format!("$loop_{}", self.labels);
        self.label(&name);
        name
    }

    /// A special register, or the address of a shared variable, in 64 bits.
    pub fn special(&mut self, name: &str) -> Register {
        let number = compute!(self, Kind::B32, "mov.u32", "{name}");
        compute!(self, Kind::B64, "cvt.u64.u32", "{number}")
    }

    /// Where a word is in the kernel's parameter.
    pub fn offset_of(&mut self, word: Word) -> usize {
        if !self.words.contains(&word) {
            self.words.push(word);
        }
        8 * self.words.iter().take_while(|&&own| own != word).count()
    }

    pub fn word(&mut self, word: Word) -> Register {
        let offset = self.offset_of(word);
        compute!(self, Kind::B64, "ld.param.u64", "[words+{offset}]")
    }

    /// The whole kernel. `head` has its name, its parameters and any directives.
    pub fn entry(self, head: &str) -> String {
        let declare =
            |kind: Kind| format!("\t.reg .{} {}<{}>;\n", kind.name(), kind.prefix(), self.registers[kind as usize] + 1);
        format!("\n.visible .entry {head}\n{{\n{}{}\tret;\n}}\n", Kind::ALL.map(declare).concat(), self.body)
    }

    /// The bits of a number, as an operand.
    pub fn literal(&self, value: f64) -> String {
        match self.kind {
            Kind::B64 => format!("0d{:016X}", value.to_bits()),
            _ => format!("0f{:08X}", (value as f32).to_bits()),
        }
    }

    pub fn number(&mut self, value: f64) -> Register {
        self.arithmetic("mov", format_args!("{}", self.literal(value)))
    }

    /// An instruction on floats, whose type is added to `opcode`.
    pub fn arithmetic(&mut self, opcode: &str, operands: fmt::Arguments) -> Register {
        let float = self.float;
        self.compute(self.kind, format_args!("{opcode}.{float}"), operands)
    }

    pub fn select(&mut self, condition: Register, then: Register, otherwise: Register) -> Register {
        self.arithmetic("selp", format_args!("{then}, {otherwise}, {condition}"))
    }

    /// Every rounding is spelled out. Otherwise `ptxas` might fuse a value in one pass and not in another, and it would no
    /// longer equal its own maximum.
    pub fn apply(&mut self, op: Op, operands: &[Register]) -> Register {
        match (op, operands) {
            (Op::Copy, &[a]) => a,
            (Op::Neg, [a]) => self.arithmetic("neg", format_args!("{a}")),
            (Op::Abs, [a]) => self.arithmetic("abs", format_args!("{a}")),
            (Op::Sqrt, [a]) => self.arithmetic("sqrt.rn", format_args!("{a}")),
            (Op::Exp, _) => self.call("exp", operands),
            (Op::Log, _) => self.call("log", operands),
            (Op::Tanh, _) => self.call("tanh", operands),
            (Op::Erf, _) => self.call("erf", operands),
            (Op::Sin, _) => self.call("sin", operands),
            (Op::Cos, _) => self.call("cos", operands),
            (Op::Pow, _) => self.call("pow", operands),
            (Op::Rsqrt, _) => {
                let root = self.apply(Op::Sqrt, operands);
                self.arithmetic("rcp.rn", format_args!("{root}"))
            }
            (Op::Sigmoid, _) => {
                let exponential = self.chain(Op::Neg, operands, Op::Exp, &[]);
                let sum = self.arithmetic("add.rn", format_args!("{exponential}, {}", self.literal(1.0)));
                self.arithmetic("rcp.rn", format_args!("{sum}"))
            }
            (Op::Add, [a, b]) => self.arithmetic("add.rn", format_args!("{a}, {b}")),
            (Op::Sub, [a, b]) => self.arithmetic("sub.rn", format_args!("{a}, {b}")),
            (Op::Mul, [a, b]) => self.arithmetic("mul.rn", format_args!("{a}, {b}")),
            (Op::Div, [a, b]) => self.arithmetic("div.rn", format_args!("{a}, {b}")),
            (Op::Min, &[a, b]) => self.extreme("min", a, b),
            (Op::Max, &[a, b]) => self.extreme("max", a, b),
            (Op::Less, &[a, b]) => self.indicator("lt", a, b),
            (Op::LessOrEqual, &[a, b]) => self.indicator("le", a, b),
            (Op::Equal, &[a, b]) => self.indicator("eq", a, b),
            (Op::Select, &[condition, then, otherwise]) => {
                let zero = self.number(0.0);
                let fails = self.compare("eq", condition, zero);
                self.select(fails, otherwise, then)
            }
            (Op::MulAdd, [a, b, c]) => self.arithmetic("fma.rn", format_args!("{a}, {b}, {c}")),
            (Op::MulMul, &[a, b, c]) => self.chain(Op::Mul, &[a, b], Op::Mul, &[c]),
            (Op::AddMul, &[a, b, c]) => self.chain(Op::Add, &[a, b], Op::Mul, &[c]),
            (Op::SubMul, &[a, b, c]) => self.chain(Op::Sub, &[a, b], Op::Mul, &[c]),
            (Op::MulMulAdd, &[a, b, c, d]) => self.chain(Op::Mul, &[a, b], Op::MulAdd, &[c, d]),
            (Op::SubMulAdd, &[a, b, c, d]) => self.chain(Op::Sub, &[a, b], Op::MulAdd, &[c, d]),
            (Op::Gate, &[a, b, c]) => self.chain(Op::Sigmoid, &[a], Op::MulMul, &[b, c]),
            (Op::SubExp, _) => self.chain(Op::Sub, operands, Op::Exp, &[]),
            _ => unreachable!("{op:?} is no elementwise op"),
        }
    }

    fn chain(&mut self, first: Op, operands: &[Register], second: Op, more: &[Register]) -> Register {
        let result = self.apply(first, operands);
        self.apply(second, &[&[result], more].concat())
    }

    fn compare(&mut self, test: &str, a: Register, b: Register) -> Register {
        let float = self.float;
        self.compute(Kind::Predicate, format_args!("setp.{test}.{float}"), format_args!("{a}, {b}"))
    }

    fn indicator(&mut self, test: &str, a: Register, b: Register) -> Register {
        let holds = self.compare(test, a, b);
        self.arithmetic("selp", format_args!("{}, {}, {holds}", self.literal(1.0), self.literal(0.0)))
    }

    /// The plain instruction would drop a NaN.
    fn extreme(&mut self, opcode: &str, a: Register, b: Register) -> Register {
        if self.kind == Kind::B32 {
            return self.arithmetic(&format!("{opcode}.NaN"), format_args!("{a}, {b}"));
        }
        let extreme = self.arithmetic(opcode, format_args!("{a}, {b}"));
        let has_nan = self.compare("nan", a, b);
        self.arithmetic("selp", format_args!("{}, {extreme}, {has_nan}", self.literal(f64::NAN)))
    }

    fn call(&mut self, function: &str, operands: &[Register]) -> Register {
        let (float, bits) = (self.float, self.kind.name());
        if let Some(body) = straight_body(&format!("{function}_{float}")) {
            return self.inline(body, operands[0]);
        }
        let names = ["first", "second"];
        self.calls_math = true;
        self.body += "\t{\n";
        for (name, operand) in names.iter().zip(operands) {
            emit!(self, ".param .{bits} {name}");
            emit!(self, "st.param.{float} [{name}], {operand}");
        }
        emit!(self, ".param .{bits} result");
        emit!(self, "call.uni (result), {function}_{float}, ({})", names[..operands.len()].join(", "));
        let result = self.arithmetic("ld.param", format_args!("[result]"));
        self.body += "\t}\n";
        result
    }

    /// `ptxas` would leave a function that is called for several elements a call, and then they could not overlap.
    fn inline(&mut self, body: &str, operand: Register) -> Register {
        let float = self.float;
        let result = self.register(self.kind);
        self.body += "\t{\n";
        for line in body.lines() {
            match line.split([' ', '\t', ',', ';']).filter(|word| !word.is_empty()).collect::<Vec<_>>()[..] {
                [opcode, to, _] if opcode.starts_with("ld.param") => emit!(self, "mov.{float} {to}, {operand}"),
                [opcode, _, from] if opcode.starts_with("st.param") => emit!(self, "mov.{float} {result}, {from}"),
                [] | ["ret"] => {}
                _ => self.body.extend([line, "\n"]),
            }
        }
        self.body += "\t}\n";
        result
    }

    /// From an element of a tensor.
    pub fn widen(&mut self, element: Register) -> Register {
        match self.dtype {
            DType::F16 => compute!(self, Kind::B32, "cvt.f32.f16", "{element}"),
            DType::BF16 => {
                let bits = compute!(self, Kind::B32, "cvt.u32.u16", "{element}");
                compute!(self, Kind::B32, "shl.b32", "{bits}, 16")
            }
            _ => element,
        }
    }

    /// To an element of a tensor.
    pub fn narrow(&mut self, value: Register) -> Register {
        match self.dtype {
            DType::F16 => compute!(self, Kind::B16, "cvt.rn.f16.f32", "{value}"),
            DType::BF16 => compute!(self, Kind::B16, "cvt.rn.bf16.f32", "{value}"),
            _ => value,
        }
    }

    /// The value of the thread of this warp whose number differs in the bit `distance`.
    pub fn shuffle(&mut self, value: Register, distance: usize) -> Register {
        let shuffle =
            |text: &mut Self, word| compute!(text, Kind::B32, "shfl.sync.bfly.b32", "{word}, {distance}, 31, -1");
        if self.kind == Kind::B32 {
            return shuffle(self, value);
        }
        let [low, high] = [(); 2].map(|()| self.register(Kind::B32));
        emit!(self, "mov.b64 {{{low}, {high}}}, {value}");
        let [low, high] = [low, high].map(|word| shuffle(self, word));
        compute!(self, Kind::B64, "mov.b64", "{{{low}, {high}}}")
    }
}

/// The body of a function of the math library, if that takes one operand and has no branch.
fn straight_body(function: &str) -> Option<&'static str> {
    let (_, rest) = MATH.split_once(&format!("{function}_param_0\n)\n{{\n"))?;
    rest.split_once("\n}\n").map(|(body, _)| body).filter(|body| !body.contains("bra"))
}

/// What comes before a module's kernels.
pub fn preamble(with_math: bool) -> String {
    if with_math {
        let is_function = |block: &&str| !block.contains(".visible");
        return MATH.split_inclusive("\n}\n").filter(is_function).collect();
    }
    let is_header = |line: &&str| [".version", ".target", ".address_size"].iter().any(|start| line.starts_with(start));
    MATH.split_inclusive('\n').filter(is_header).collect()
}
