//! The simulator keeps the contract, on one rail and on several bad ones.

use super::*;
use crate::conformance::Pair;

const PLAIN: Conditions = Conditions { delay: 0.3, ..Conditions::ideal(Limits::new(300, 1000, 1 << 20), 3) };

fn pair(conditions: Conditions) -> Pair<SimBtl> {
    let network = Network::new(1, conditions);
    Pair::new(network.endpoint(), network.endpoint())
}

crate::conformance_suite!(pair(PLAIN));

mod on_bad_rails {
    use super::*;

    const BAD: Conditions =
        Conditions { rails: 4, slowness: 0.9, stall: 0.5, detection_delay: 50, linger: 0.9, ..PLAIN };

    crate::conformance_suite!(pair(BAD));
}
