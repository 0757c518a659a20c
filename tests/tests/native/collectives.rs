//! The Rust API's collectives. `tests/mpi/collectives.c` tries the algorithms at more sizes.

use estafet::{ANY_SOURCE, Communicator, Error, Op, PeerErrorKind, Reduction, init};
use estafet_tests::{Job, TWO_HOSTS, noise};

use crate::{UNNOTICED, assert_lost, die};

fn call_each(ranks: &Communicator, len: usize) {
    let rank = ranks.rank();
    let size = ranks.size();
    let root = size / 2;
    let block = |from: usize, to: usize| noise(100 * from + to, len);
    let from_all = |to| Vec::from_iter((0..size).flat_map(|from| block(from, to)));
    let to_all = |from| Vec::from_iter((0..size).flat_map(|to| block(from, to)));
    let mut one = block(rank, 0);
    let mut all = vec![0; size * len];

    ranks.gather(root, &one, if rank == root { &mut all } else { &mut [] }).unwrap();
    assert!(rank != root || all == from_all(0));
    ranks.bcast(root, &mut one).unwrap();
    assert!(one == block(root, 0));
    ranks.scatter(root, &to_all(rank), &mut one).unwrap();
    assert!(one == block(root, rank));
    ranks.alltoall(&to_all(rank), &mut all).unwrap();
    assert!(all == from_all(rank));
    ranks.reduce_scatter(Op::BitXor, &to_all(rank), &mut one).unwrap();
    assert!((0..len).all(|at| one[at] == all.iter().skip(at).step_by(len).fold(0, |so_far, byte| so_far ^ byte)));

    // Rank r has r elements for everybody.
    let mut blocks = Vec::from_iter((0..size).map(|from| vec![0; from]));
    let expected = Vec::from_iter((0..size).map(|from| vec![from; from]));
    ranks.allgatherv(&expected[rank], &mut Vec::from_iter(blocks.iter_mut().map(|it| &mut it[..]))).unwrap();
    assert_eq!(blocks, expected);
    blocks[rank].fill(0);
    ranks.scatterv(root, &Vec::from_iter(expected.iter().map(|it| &it[..])), &mut blocks[rank]).unwrap();
    assert_eq!(blocks, expected);
    blocks.iter_mut().for_each(|block| block.fill(0));
    ranks
        .alltoallv(&vec![&expected[rank][..]; size], &mut Vec::from_iter(blocks.iter_mut().map(|it| &mut it[..])))
        .unwrap();
    assert_eq!(blocks, expected);

    // A pair is a number of digits, and their value.
    let append = Reduction::ordered(|[a, b]: [u64; 2], [c, d]| [a + c, b * 10u64.pow(c as u32) + d]);
    let digits = ranks.iallreduce(append, vec![[1, rank as u64 + 1]; len]).unwrap();
    let sent = ranks.ibcast(root, block(rank, 1)).unwrap();
    ranks.ibarrier().unwrap().wait().unwrap();
    assert!(sent.test() && sent.wait().unwrap() == block(root, 1));
    assert!(
        digits.wait().unwrap()
            == vec![[size as u64, (1..=size as u64).fold(0, |value, digit| 10 * value + digit)]; len]
    );

    let status = ranks.sendrecv((rank + 1) % size, 5, &block(rank, 2), ANY_SOURCE, 5, &mut one).unwrap();
    assert!((status.source + 1) % size == rank && one == block(status.source, 2));
}

#[test]
fn each_works_on_the_world_and_on_parts_of_it() {
    let body = || {
        let world = init().unwrap();
        let rank = world.rank() as u32;
        let part = world.split((rank > 0).then_some(rank % 2), 9 - rank).unwrap();
        assert_eq!(
            part.as_ref().map(|part| (part.size(), part.rank())),
            (rank > 0).then(|| (3, (6 - rank as usize) / 2))
        );
        // The same tag does not lead a part's receive to it.
        let own = world.isend(world.rank(), 5, vec![1u8]).unwrap();
        for len in [0, 3, 100_000] {
            part.iter().for_each(|part| call_each(part, len));
            call_each(&world.with_context(4), len);
        }
        assert_eq!(world.recv(world.rank(), 5, &mut [0u8]).and(own.wait()).unwrap().0, [1]);
    };
    Job::of(7).run_on_each(body);
    Job::of(7).on_hosts(TWO_HOSTS, "aab").run(body).quiet();
}

#[test]
fn arguments_that_do_not_fit_are_refused_and_another_length_is_reported() {
    Job::of(2).run_on_each(|| {
        let world = init().unwrap();
        assert!(matches!(world.bcast(2, &mut [0]), Err(Error::NoSuchRank { rank: 2, .. })));
        assert!(matches!(world.ibcast(2, vec![0]), Err(Error::NoSuchRank { .. })));
        assert!(matches!(world.allreduce(Op::Sum, &[1, 2], &mut [0]), Err(Error::Misuse(_))));
        assert!(matches!(world.allgather(&[1], &mut [0; 3]), Err(Error::Misuse(_))));
        world.barrier().unwrap();
        let outcome = world.bcast(0, &mut vec![0u8; 9 - world.rank()]);
        assert!(world.rank() == 0 || outcome.unwrap_err().to_string().contains("another amount of data"));
    });
}

#[test]
fn a_death_fails_only_the_parts_that_have_that_rank() {
    Job::of(4).around_rank(UNNOTICED).run_on_each(|| {
        let world = init().unwrap();
        let half = world.split(world.rank() as u32 / 2, 0).unwrap().unwrap();
        half.barrier().and(world.barrier()).unwrap();
        let mut data = [0];
        if world.rank() == 3 {
            for from in 0..3 {
                world.recv(from, 0, &mut data).unwrap();
            }
            die();
        }
        world.send(3, 0, &data).unwrap();
        assert_lost(world.allreduce_in_place(Op::Max, &mut data), 3, PeerErrorKind::Died);
        assert_eq!(half.barrier().is_ok(), world.rank() < 2);
    });
}
