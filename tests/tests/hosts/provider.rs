//! `tests/c/provider.c`.

use estafet_tests::c::provider_client;
use estafet_tests::{conda, finish, prefix, program};

#[test]
fn one_binary_follows_the_manual_in_libfabric_1_and_2() {
    let scratch = tempfile::tempdir().unwrap();
    let (client, cases) = provider_client(scratch.path());
    for (library, btl) in [("".into(), "sm"), (conda("mpich/lib/libfabric.so.1"), "tcp")] {
        for case in cases.clone() {
            let mut command = program(&client);
            command.env("LD_PRELOAD", &library).env("ESTAFET_MCA_btl", btl).env("FI_PROVIDER", "estafet");
            let ended = finish(command.env("FI_PROVIDER_PATH", prefix().join("lib/libfabric")).arg(case));
            if case == "addresses" {
                ended.ok().saying(&["a peer cannot be added", "an endpoint (pid "]);
            } else {
                ended.quiet();
            }
        }
    }
}
