//! The options that a user has given to Open MPI, on its command line or in the environment.
//!
//! Both reach a rank as `OMPI_MCA_*` variables. One that concerns messages is followed if it has a meaning here, and is
//! otherwise reported. Any of Estafet's own settings overrides one that is followed.

use std::{env, fs};

use estafet_mca::{Assignment, Level, Sources};

use crate::params::all_params;

const PREFIX: &str = "OMPI_MCA_";
/// What the names of Estafet's own parameters follow among Open MPI's variables.
pub const OUR_PREFIX: &str = "OMPI_MCA_pml_estafet_";

/// They say what the network allows, or how ranks are to behave, and have the same names here.
const SAME: [&str; 12] = [
    "btl_base_verbose",
    "btl_tcp_disable_family",
    "btl_tcp_if_exclude",
    "btl_tcp_if_include",
    "btl_tcp_port_min_v4",
    "btl_tcp_port_min_v6",
    "btl_tcp_port_range_v4",
    "btl_tcp_port_range_v6",
    "btl_tcp_links",
    "mpi_leave_pinned",
    "mpi_preconnect_all",
    "mpi_yield_when_idle",
];
const RENAMED: [(&str, &str); 7] = [
    ("btl_openib_gid_index", "btl_verbs_gid_index"),
    ("btl_openib_ib_service_level", "btl_verbs_ib_service_level"),
    ("btl_openib_if_exclude", "btl_verbs_if_exclude"),
    ("btl_openib_if_include", "btl_verbs_if_include"),
    ("btl_openib_pkey", "btl_verbs_pkey"),
    ("btl_openib_traffic_class", "btl_verbs_traffic_class"),
    ("mpi_preconnect_mpi", "mpi_preconnect_all"),
];
/// Each of our transports, and those of Open MPI's that use the same path.
const TRANSPORTS: [(&str, &[&str]); 4] = [
    ("sm", &["sm", "vader", "smcuda"]),
    ("tcp", &["tcp"]),
    ("verbs", &["openib", "uct"]),
    ("ofi", &["ofi", "usnic", "ugni"]),
];
/// The components that Estafet replaces, and what the names of its own parameters for them start with.
const REPLACED: [(&str, &str); 8] = [
    ("btl_vader_", "btl_sm_"),
    ("btl_sm_", "btl_sm_"),
    ("btl_tcp_", "btl_tcp_"),
    ("btl_self_", "btl_self_"),
    ("btl_openib_", "btl_verbs_"),
    ("pml_ob1_", "pml_"),
    ("pml_ucx_", "pml_"),
    ("pml_monitoring_", "pml_"),
];

/// Adds Estafet's parameters among this process's `OMPI_MCA_*` variables, and those of Open MPI's own.
pub fn add_environment(sources: &mut Sources) {
    sources.add_variables(OUR_PREFIX, Level::CommandLine);
    for (variable, text) in env::vars_os() {
        if let Some(name) = variable.to_string_lossy().strip_prefix(PREFIX) {
            add(sources, name, text.to_string_lossy().trim(), has_active_port);
        }
    }
}

fn has_active_port() -> bool {
    let entries = |directory: std::path::PathBuf| fs::read_dir(directory).into_iter().flatten().flatten();
    let mut ports = entries("/sys/class/infiniband".into()).flat_map(|device| entries(device.path().join("ports")));
    ports.any(|port| fs::read_to_string(port.path().join("state")).is_ok_and(|state| state.contains("ACTIVE")))
}

fn add(sources: &mut Sources, name: &str, text: &str, has_active_port: fn() -> bool) {
    let assign = |ours: &str, text: &str| Assignment::new(ours, text, Level::Inherited, format!("{PREFIX}{name}"));
    let single_copy = |mechanism| Ok(Some(assign("btl_sm_single_copy_mechanism", mechanism)));
    let renamed = RENAMED.iter().find(|(theirs, _)| *theirs == name);
    let outcome = match (name, text, renamed) {
        _ if SAME.contains(&name) => Ok(Some(assign(name, text))),
        (.., Some((_, ours))) => Ok(Some(assign(ours, text))),
        ("btl", ..) => exclusions(text).map(|excluded| {
            let warning = format!("Open MPI's btl={text} leaves this host's RDMA port unused; add openib, or drop it");
            let excluded = excluded?;
            let warning = (excluded.contains(&"verbs") && has_active_port()).then_some(warning);
            Some(assign("btl", &format!("^{}", excluded.join(","))).with_warning(warning))
        }),
        ("btl_vader_single_copy_mechanism" | "btl_sm_single_copy_mechanism", "none" | "cma", _) => single_copy(text),
        ("smsc", "cma", _) => single_copy("cma"),
        ("smsc", ..) if text.starts_with('^') && text.contains("cma") => single_copy("none"),
        // These only keep Open MPI's own transports quiet, or let them do what ours do anyway.
        _ if name.contains("_warn_") || name == "btl_openib_allow_ib" => Ok(None),
        _ => advice(name).map_or(Ok(None), Err),
    };
    match outcome {
        Ok(assignment) => sources.assignments.extend(assignment),
        Err(advice) => sources.warnings.push(format!("Open MPI's {name}={text} does not apply to Estafet; {advice}")),
    }
}

/// Our transports that Open MPI's `list` rules out, if any. That form lets a listed transport be missing, as it may be
/// in Open MPI.
fn exclusions(list: &str) -> Result<Option<Vec<&'static str>>, String> {
    let names = Vec::from_iter(list.trim_start_matches('^').split(',').map(str::trim));
    let unnamed = TRANSPORTS.iter().filter(|(_, theirs)| !theirs.iter().any(|name| names.contains(name)));
    let unnamed = Vec::from_iter(unnamed.map(|(ours, _)| *ours));
    let advice = "choose its transports with `--mca pml_estafet_btl`";
    match list.starts_with('^') {
        // Sites write `^openib` to mean that RDMA is left to UCX, not that it is unwanted.
        true if unnamed.contains(&"sm") && unnamed.contains(&"tcp") => Ok(None),
        false if list.is_empty() || unnamed.is_empty() => Ok(None),
        false if unnamed.len() < TRANSPORTS.len() => Ok(Some(unnamed)),
        _ => Err(advice.into()),
    }
}

/// For an option of a component that Estafet replaces.
fn advice(name: &str) -> Option<String> {
    let (ours, rest) = REPLACED.iter().find_map(|(theirs, ours)| Some((ours, name.strip_prefix(theirs)?)))?;
    let ours = format!("{ours}{rest}");
    Some(if name.starts_with("pml_monitoring_") {
        "use `--mca pml_estafet_pml_show_counters 1`".into()
    } else if all_params().iter().any(|spec| spec.name == ours) {
        format!("its own defaults differ, and `--mca pml_estafet_{ours}` changes that one")
    } else {
        "`estafet info` lists its parameters".into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{BTL, load_settings};

    /// The transports that are left, and the warnings.
    fn outcome(name: &str, text: &str, has_active_port: fn() -> bool) -> (String, String) {
        let mut sources = Sources::default();
        add(&mut sources, name, text, has_active_port);
        let settings = load_settings(&sources).unwrap();
        let allowed = TRANSPORTS.map(|(ours, _)| ours).into_iter().filter(|name| settings.get(&BTL).allows(name));
        (Vec::from_iter(allowed).join(","), settings.warnings().join("\n"))
    }

    #[test]
    fn only_a_list_of_included_transports_is_followed() {
        const ALL: &str = "sm,tcp,verbs,ofi";
        for (list, allowed, is_reported) in [
            ("self,tcp", "tcp", false),
            ("vader, self", "sm", false),
            ("self,smcuda,openib", "sm,verbs", false),
            ("^openib,uct", ALL, false),
            ("", ALL, false),
            ("^tcp", ALL, true),
            ("self", ALL, true),
        ] {
            let (found, warnings) = outcome("btl", list, || false);
            assert_eq!((&found[..], warnings.contains("does not apply")), (allowed, is_reported), "{list}");
        }
    }

    #[test]
    fn an_unused_rdma_port_is_reported() {
        assert!(outcome("btl", "self,tcp", || true).1.contains("leaves this host's RDMA port unused"));
        assert_eq!(outcome("btl", "self,openib", || true).1, "");
    }

    #[test]
    fn tuning_is_reported_and_other_frameworks_are_left_alone() {
        let warning = |name| outcome(name, "1", || false).1;
        assert!(warning("btl_vader_eager_limit").contains("pml_estafet_btl_sm_eager_limit"));
        assert!(warning("pml_monitoring_enable").contains("does not apply"));
        for name in ["btl_openib_warn_no_device_params_found", "rmaps_base_oversubscribe", "btl_tcp_links"] {
            assert_eq!(warning(name), "");
        }
    }
}
