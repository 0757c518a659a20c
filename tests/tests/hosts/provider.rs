//! `tests/c/provider.c`.

use estafet_tests::{conda, finish, prefix, program, root};

#[test]
fn one_binary_follows_the_manual_in_libfabric_1_and_2() {
    let scratch = tempfile::tempdir().unwrap();
    let (client, mut compiler) = (scratch.path().join("client"), program("cc"));
    compiler.args(["-O1", "-g", "-Wall", "-Wextra", "-Werror", "-pthread"]).arg(root().join("tests/c/provider.c"));
    finish(compiler.args(["-lfabric", "-o"]).arg(&client)).ok();
    for (library, btl) in [("".into(), "sm"), (conda("mpich/lib/libfabric.so.1"), "tcp")] {
        let cases = "refusals messages buffers_for_many peeks racing_claims sleeping many_sleepers addresses leftovers";
        for case in cases.split(' ') {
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
