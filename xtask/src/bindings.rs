//! `cargo xtask bindings`: what `sys/generated` holds.

use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::packages::require;
use crate::shell::{cargo, output, root, run};

/// Types whose layout differs between machines come from `libc`.
const FROM_LIBC: &str = "pthread_mutex_t pthread_cond_t";

struct Library {
    module: &'static str,
    /// Its name for `pkg-config`, and its headers with spaces between them.
    package: &'static str,
    header: &'static str,
    credit: &'static str,
    /// Patterns, with spaces between them.
    functions: &'static str,
    types: &'static str,
    constants: &'static str,
    opaque: &'static str,
}

const RDMA_CORE: &str = "rdma-core, used under the OpenIB.org BSD licence";
const LIBRARIES: [Library; 5] = [
    Library {
        module: "verbs",
        package: "libibverbs",
        header: "infiniband/verbs.h",
        credit: RDMA_CORE,
        functions: "ibv_(get|free)_device_list ibv_get_device_name ibv_(open|close)_device ibv_query_(device|port|gid|pkey) \
            ibv_(alloc|dealloc)_pd ibv_(reg|dereg)_mr ibv_(create|destroy)_(comp_channel|cq|srq|qp|ah) ibv_modify_(qp|srq) \
            ibv_get_(cq|async)_event ibv_ack_(cq_events|async_event) ibv_(wc_status|event_type)_str",
        types: "ibv_(access_flags|send_flags|qp_attr_mask|srq_attr_mask|port_attr)",
        constants: "",
        opaque: "ibv_(wq|mw|mw_bind)",
    },
    Library {
        module: "rdmacm",
        package: "librdmacm",
        header: "rdma/rdma_cma.h",
        credit: RDMA_CORE,
        functions: "rdma_(create|destroy)_(event_channel|id) rdma_(bind|resolve)_addr rdma_resolve_route rdma_listen \
            rdma_(connect|accept|reject|establish) rdma_(get|ack)_cm_event rdma_event_str rdma_init_qp_attr rdma_get_src_port",
        types: "",
        constants: "",
        opaque: "ibv_sa_path_rec",
    },
    Library {
        module: "hwloc",
        package: "hwloc",
        header: "hwloc.h",
        credit: "hwloc, used under the BSD 3-clause licence",
        functions: "hwloc_topology_(init|load|destroy|set_synthetic|get_depth) hwloc_get_(nbobjs|obj)_by_depth \
            hwloc_bitmap_(isset|weight)",
        types: "",
        constants: "",
        opaque: "hwloc_(obj_attr_u|info_s)",
    },
    Library {
        module: "fabric",
        package: "libfabric",
        header: "rdma/fi_tagged.h rdma/fi_cm.h rdma/fi_rma.h rdma/fi_errno.h rdma/providers/fi_prov.h",
        credit: "libfabric, used under the BSD 2-clause licence",
        functions: "fi_(version|getinfo|dupinfo|freeinfo|fabric|strerror)",
        types: "fi_provider fi_cq_(msg|data|tagged)_entry",
        constants: "FI_(MSG|RMA|TAGGED|READ|WRITE|RECV|SEND|REMOTE_.*|MULTI_RECV|MORE|PEEK|CLAIM|DISCARD|INJECT) \
            FI_(.*_COMPLETE|.*COMPLETION|LOCAL_COMM|DIRECTED_RECV|AFFINITY|SYNC_ERR|SYMMETRIC|PROV_ATTR_ONLY) \
            FI_(CONTEXT2?|MR_.*|ORDER_.*|CLASS_.*|OPT_ENDPOINT|OPT_MIN_MULTI_RECV|ENABLE|GETWAIT|[GS]ETOPSFLAG) \
            FI_E(AVAIL|TRUNC|TOOSMALL|BADFLAGS|OPBADSTATE|NOCQ|NOAV|DOMAIN)",
        opaque: "fid_nic",
    },
    Library {
        module: "pmix",
        package: "pmix",
        header: "pmix.h",
        credit: "OpenPMIx, used under the BSD 3-clause licence",
        functions: "PMIx_(Init|Finalize|Put|Commit|Fence|Get|Connect|Disconnect|Register_event_handler|Error_string)",
        types: "",
        constants: "PMIX_(SUCCESS|GLOBAL|BOOL|UINT32|STRING|BYTE_OBJECT|PROC|RANK_WILDCARD|JOB_SIZE|LOCAL_PEERS) \
            PMIX_(SERVER_NSPACE|COLLECT_DATA|IMMEDIATE|OPTIONAL|EVENT_AFFECTED_PROC) \
            PMIX_ERR_(NOT_FOUND|TIMEOUT|PROC_ABORTED|PROC_ABORTED_BY_SIG|PROC_TERM_WO_SYNC)",
        opaque: "pmix_(proc_info|coord|geometry|device_distance|endpoint|data_buffer|.*_stats)",
    },
];

pub fn bindings() -> Result<()> {
    require(&[
        "libclang-dev",
        "libfabric-dev",
        "libhwloc-dev",
        "libibverbs-dev",
        "libpmix-dev",
        "librdmacm-dev",
        "pkgconf",
    ])?;
    if output(Command::new("bindgen").arg("--version")).is_err() {
        run(&mut cargo("install --locked bindgen-cli"))?;
    }
    for Library { module, package, header, credit, functions, types, constants, opaque } in LIBRARIES {
        let mut bindgen = Command::new("bindgen");
        let name = module[..1].to_uppercase() + &module[1..];
        let includes = output(Command::new("pkg-config").args(["--variable=includedir", package]))?;
        let mut headers = header.split(' ').map(|header| format!("{}/{header}", includes.trim()));
        bindgen.current_dir(root()).args(headers.next()).args(["--dynamic-loading", &name]);
        bindgen.args("--dynamic-link-require-all --no-layout-tests --no-doc-comments --no-derive-debug".split(' '));
        bindgen.args(
            "--with-derive-default --no-prepend-enum-name --ctypes-prefix libc --rust-target 1.85 --rust-edition 2024"
                .split(' '),
        );
        let mut imports = String::new();
        if module == "rdmacm" {
            bindgen.args(["--blocklist-file", ".*/verbs.h"]);
            imports += "use crate::verbs::*;\n";
        }
        for (option, patterns) in [
            ("allowlist-function", functions),
            ("allowlist-type", types),
            ("allowlist-var", constants),
            ("opaque-type", opaque),
            ("blocklist-type", FROM_LIBC),
        ] {
            bindgen.args(patterns.split_whitespace().map(|pattern| format!("--{option}={pattern}")));
        }
        bindgen.args(["--", "-I", includes.trim()]).args(headers.flat_map(|header| ["-include".into(), header]));
        let mut code = output(&mut bindgen)?;
        if module == "fabric" {
            // Its flags are 64 bits wide, and bindgen gives each macro the least type that holds it.
            code = code.replace(": u32 = ", ": u64 = ");
        }
        let used: Vec<_> = FROM_LIBC.split(' ').filter(|name| code.contains(&format!(" {name},"))).collect();
        imports.extend(used.iter().map(|name| format!("use libc::{name};\n")));
        let notice = format!("// Made by `cargo xtask bindings` from {header} of {credit}.\n");
        fs::write(root().join(format!("sys/generated/{module}.rs")), notice + &imports + &code)?;
    }
    Ok(())
}
