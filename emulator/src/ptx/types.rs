//! PTX's types and state spaces.

use crate::float::{self, Format};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Predicate,
    Bits,
    Unsigned,
    Signed,
    Float(Format),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Type {
    pub kind: Kind,
    /// Of the whole, which for a pair is twice an element's.
    pub bits: u32,
    pub is_pair: bool,
}

impl Type {
    pub(crate) const PREDICATE: Self = Self::new(Kind::Predicate, 1);
    pub(crate) const B32: Self = Self::new(Kind::Bits, 32);
    pub(crate) const B64: Self = Self::new(Kind::Bits, 64);
    /// No value has this type: the decoder makes two of 64 bits of it.
    pub(crate) const B128: Self = Self::new(Kind::Bits, 128);
    pub(crate) const U32: Self = Self::new(Kind::Unsigned, 32);

    pub(crate) const fn new(kind: Kind, bits: u32) -> Self {
        Self { kind, bits, is_pair: false }
    }

    /// `name` has no dot.
    pub(crate) fn named(name: &str) -> Option<Self> {
        let (element, is_pair) = name.strip_suffix("x2").map_or((name, false), |element| (element, true));
        let (format, bits) = match element {
            "e4m3" => (float::E4M3, 8),
            "e5m2" => (float::E5M2, 8),
            "f16" => (float::F16, 16),
            "bf16" => (float::BF16, 16),
            "tf32" => (float::TF32, 32),
            "f32" => (float::F32, 32),
            "f64" => (float::F64, 64),
            _ => return Self::integer(name),
        };
        let bits = if is_pair { 2 * bits } else { bits };
        (bits <= 64).then_some(Self { kind: Kind::Float(format), bits, is_pair })
    }

    fn integer(name: &str) -> Option<Self> {
        let (kind, bits) = match name.split_at_checked(1)? {
            ("p", "red") => return Some(Self::PREDICATE),
            ("b", "128") => return Some(Self::B128),
            ("u", "16x2") => return Some(Self { kind: Kind::Unsigned, bits: 32, is_pair: true }),
            ("s", "16x2") => return Some(Self { kind: Kind::Signed, bits: 32, is_pair: true }),
            ("b", bits) => (Kind::Bits, bits),
            ("u", bits) => (Kind::Unsigned, bits),
            ("s", bits) => (Kind::Signed, bits),
            _ => return None,
        };
        let bits = bits.parse().ok().filter(|bits| matches!(bits, 8 | 16 | 32 | 64))?;
        Some(Self::new(kind, bits))
    }

    pub(crate) fn bytes(self) -> usize {
        self.bits.div_ceil(8) as usize
    }

    pub(crate) fn format(self) -> Option<Format> {
        if let Kind::Float(format) = self.kind { Some(format) } else { None }
    }

    /// Whether a register of this type can be an operand of type `wanted`. Loads, stores and `cvt` take wider ones too.
    pub(crate) fn serves_as(self, wanted: Self, may_be_wider: bool) -> bool {
        let is_wider = may_be_wider && self.bits > wanted.bits && self != Self::B128;
        let is_wide_enough = self.bits == wanted.bits || is_wider;
        match (self.kind, wanted.kind) {
            (Kind::Predicate, _) | (_, Kind::Predicate) => self == wanted,
            (Kind::Bits, _) | (_, Kind::Bits) => is_wide_enough,
            (Kind::Float(_), _) | (_, Kind::Float(_)) => self == wanted,
            _ => is_wide_enough && self.is_pair == wanted.is_pair,
        }
    }

    pub(crate) fn is_signed(self) -> bool {
        self.kind == Kind::Signed
    }

    #[inline]
    pub(crate) fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }

    /// Extends the low bits to 64, by their sign if the type has one.
    #[inline]
    pub(crate) fn extend(self, bits: u64) -> u64 {
        let sign = self.sign();
        ((bits & self.mask()) ^ sign).wrapping_sub(sign)
    }

    /// A number that orders as the integer does.
    #[inline]
    pub(crate) fn rank(self, bits: u64) -> u64 {
        (bits & self.mask()) ^ self.sign()
    }

    #[inline]
    pub(crate) fn integer_value(self, bits: u64) -> i128 {
        i128::from(self.rank(bits)) - i128::from(self.sign())
    }

    /// The nearest integer of this type, extended to 64 bits.
    pub(crate) fn saturate(self, value: i128) -> u64 {
        let least = -i128::from(self.sign());
        value.clamp(least, least + i128::from(self.mask())) as u64
    }

    #[inline]
    fn sign(self) -> u64 {
        u64::from(self.is_signed()) << (self.bits - 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Generic,
    Global,
    Constant,
    Shared,
    Local,
    Parameter,
    Register,
}

impl Space {
    /// `name` has no dot.
    pub(crate) fn named(name: &str) -> Option<Self> {
        Some(match name {
            "global" => Self::Global,
            "const" => Self::Constant,
            // With no `mapa`, a cluster's shared memory can only be the block's own.
            "shared" | "shared::cta" | "shared::cluster" => Self::Shared,
            "local" => Self::Local,
            "param" | "param::entry" | "param::func" => Self::Parameter,
            "reg" => Self::Register,
            _ => return None,
        })
    }
}
