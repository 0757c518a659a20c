//! What the 64 bits of a tag mean to the host, for reports. Matching does not depend on it.

use estafet_engine::{Heading, Pattern, Tag, TagDecoder};
use estafet_sys::fabric::FI_TAGGED;

use crate::operation::context_of;

/// MPICH and Intel MPI put MPI's tag lowest, in this many bits, and their context above it.
const TAG_BITS: [(&str, u32); 2] = [("MPIR_CVAR_CH4_NETMOD", 31), ("I_MPI_FABRICS", 20)];
const CONTEXT_BITS: u32 = 20;

/// The host is known by what `estafet exec` has set for it.
pub fn of_host() -> TagDecoder {
    let tag_bits = TAG_BITS.into_iter().find(|(variable, _)| std::env::var_os(variable).is_some()).map(|it| it.1);
    Box::new(move |pattern: Pattern| {
        let (Tag(bits), ignored) = pattern.tag();
        let (communicator, tag) = match tag_bits {
            _ if pattern.context() != context_of(FI_TAGGED) => {
                return Heading { purpose: Some("an untagged message".into()), ..Heading::default() };
            }
            Some(width) => ((bits as u64 >> width) % (1 << CONTEXT_BITS), bits & ((1 << width) - 1)),
            None => (0, bits),
        };
        // Each communicator has the next context for its collectives.
        let purpose = (communicator % 2 == 1).then(|| format!("a collective with tag {tag}"));
        Heading {
            communicator: communicator & !1,
            tag: (ignored & 1 == 0).then_some(tag),
            purpose,
            ..Heading::default()
        }
    })
}
