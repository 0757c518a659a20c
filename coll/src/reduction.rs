//! How the elements of a reduction are combined.

use estafet_datatype::{Element, Op, Region, RegionMut};

/// An operation of the caller's.
pub struct Custom {
    /// The length of an element in bytes, which is not zero.
    pub element_len: usize,
    /// Otherwise the ranks' elements are combined in the order of the ranks.
    pub is_commutative: bool,
    /// Combines the first elements with the second, in that order, into the second. It must not call Estafet.
    pub apply: Box<dyn Fn(Region, RegionMut) + Send + Sync>,
}

/// An associative operation, and what it works on.
#[expect(missing_docs, reason = "each is named after its contents")]
pub enum Reduction {
    Builtin(Op, Element),
    Custom(Custom),
}

impl Reduction {
    /// The length of an element in bytes.
    #[inline(always)]
    pub fn element_len(&self) -> usize {
        match self {
            Self::Builtin(_, element) => element.size(),
            Self::Custom(custom) => custom.element_len,
        }
    }

    pub(crate) fn is_commutative(&self) -> bool {
        !matches!(self, Self::Custom(Custom { is_commutative: false, .. }))
    }

    /// `into` is `right`, or overlaps neither.
    #[inline(always)]
    pub(crate) fn combine(&self, into: RegionMut, left: Region, right: Region) {
        match self {
            Self::Builtin(op, element) => op.combine(*element, into, left, right),
            Self::Custom(_) if left.is_empty() => {}
            Self::Custom(custom) => {
                into.copy_from(right);
                (custom.apply)(left, into);
            }
        }
    }

    /// Combines this rank's elements with another's, which it may overwrite. The operands keep their order even if the
    /// operation is commutative, so that both ranks get the same bits. `into` is `own`, or overlaps neither.
    pub(crate) fn merge(&self, into: RegionMut, own: Region, theirs: RegionMut, own_is_first: bool) {
        match self {
            _ if !own_is_first => self.combine(into, theirs.readable(), own),
            Self::Builtin(op, element) => op.combine(*element, into, own, theirs.readable()),
            Self::Custom(_) => {
                self.combine(theirs, own, theirs.readable());
                into.copy_from(theirs.readable());
            }
        }
    }
}
