use btl_unix::UnixBtl;
use estafet::transport::{Pair, conformance_suite, open_alone};

fn pair() -> Pair<UnixBtl> {
    Pair::new(open_alone(&[]), open_alone(&[("btl_unix_eager_limit", "1k")])).without_rdma()
}

conformance_suite!(pair());
