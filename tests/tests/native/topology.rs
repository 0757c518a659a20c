//! The machine's parts, as hwloc describes them.

use estafet_sys::Topology;

#[test]
fn distances_and_cores_follow_the_hierarchy() {
    let topology = Topology::load(Some(c"package:2 numa:1 l3:2 core:2 pu:2")).expect("libhwloc was not found");
    assert_eq!([1, 2, 4, 8].map(|other| topology.distance(0, &[other])), [2, 4, 8, 16].map(Some));
    assert_eq!(topology.cores().nth(3), Some(&[6, 7][..]));
}
