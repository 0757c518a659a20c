//! Parameter files and the order of sources, through real files.

use std::fs;
use std::path::Path;

use estafet_mca::{Assignment, Error, Level, PARAM_FILES, Param, Settings, Sources};
use tempfile::TempDir;

static LIMIT: Param<usize> = Param::number("eager_limit", "4k", 0..=1 << 20, "A size.");
static MODE: Param<&str> = Param::choice("mode", &["auto", "copy"], "A word.");

const USER_FILE: &str = ".estafet/mca-params.conf";

fn write(root: &Path, name: &str, text: impl AsRef<[u8]>) {
    let path = root.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

fn load(root: &Path, assignments: &[Assignment]) -> Result<Settings, Error> {
    let sources = Sources {
        assignments: assignments.into(),
        home: Some(root.into()),
        prefix: Some(root.into()),
        warnings: Vec::new(),
    };
    Settings::load(&[&LIMIT.spec, &MODE.spec, &PARAM_FILES.spec], &sources)
}

fn load_file(text: impl AsRef<[u8]>) -> Result<Settings, Error> {
    let root = TempDir::new().unwrap();
    write(root.path(), USER_FILE, text);
    load(root.path(), &[])
}

#[test]
fn each_source_beats_the_one_before() {
    let root = TempDir::new().unwrap();
    let root = root.path();
    let limit = |given: &[Assignment]| load(root, given).unwrap().get(&LIMIT);
    assert_eq!(limit(&[]), 4096);
    let mut given = vec![Assignment::new("eager_limit", "1", Level::Inherited, "host")];
    assert_eq!(limit(&given), 1);
    write(root, "etc/estafet-mca-params.conf", "eager_limit = 2");
    assert_eq!(limit(&given), 2);
    write(root, USER_FILE, "eager_limit = 9\neager_limit = 3");
    assert_eq!(limit(&given), 3);
    for (value, level) in [(4, Level::HostFile), (5, Level::Environment), (6, Level::CommandLine)] {
        given.insert(0, Assignment::new("eager_limit", &value.to_string(), level, "here"));
        assert_eq!(limit(&given), value);
    }
    write(root, "etc/estafet-mca-params-override.conf", "\neager_limit = 7");
    let settings = load(root, &given).unwrap();
    assert_eq!(settings.get(&LIMIT), 7);
    assert!(settings.warnings()[0].ends_with("override.conf:2 fixes it"));
}

#[test]
fn a_list_of_files_replaces_the_usual_ones_and_the_leftmost_wins() {
    let root = TempDir::new().unwrap();
    let root = root.path();
    write(root, USER_FILE, "eager_limit = 1");
    write(root, "a", "eager_limit = 2");
    write(root, "b", "eager_limit = 3\nmode = copy");
    let with = |list: &str| {
        let list = list.replace('@', root.to_str().unwrap());
        load(root, &[Assignment::new("mca_base_param_files", &list, Level::Environment, "here")])
    };
    let both = with("@/a,@/b").unwrap();
    assert_eq!((both.get(&LIMIT), both.get(&MODE)), (2, "copy"));
    assert_eq!(with("none").unwrap().get(&LIMIT), 4096);
    assert!(matches!(with("@/missing"), Err(Error::Unreadable { .. })));
}

#[test]
fn files_as_people_type_them_read_like_clean_ones() {
    for text in [
        "eager_limit=16k\nmode=copy",
        "\u{feff}eager_limit = 16k\r\n\r\nmode = copy\r\n",
        "# old line ends\reager_limit = 16k\rmode = copy\r",
        "\t EAGER_LIMIT\t=\u{a0}16K  \n Mode = COPY",
        "eager_limit = \"16k\" # tuned\n'mode' = 'copy' // forced",
        "/* mode = auto\n*/ eager_limit = /* bytes */ 16384\n--mca mode   copy",
    ] {
        let settings = load_file(text).unwrap();
        assert_eq!((settings.get(&LIMIT), settings.get(&MODE)), (16384, "copy"), "{text:?}");
        assert!(settings.warnings().is_empty());
    }
}

#[test]
fn what_cannot_be_read_is_named() {
    let too_large = vec![b'\n'; (1 << 20) + 1];
    for (text, message) in [
        (&b"\neager_limit = lots"[..], "eager_limit cannot be \"lots\""),
        (b"\neager_limit = 2m", "conf:2): it takes a number from 0 to 1m"),
        (b"eager_limit: 16k", "conf:1: a line must read"),
        (b"/* mode = copy", "comment has no end"),
        (b"\xff\xfem\0o\0", "not UTF-8"),
        (&too_large, "limit of 1 MiB"),
    ] {
        let error = load_file(text).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn an_unknown_name_suggests_the_nearest() {
    let settings = load_file("eagre_limit = 1").unwrap();
    assert_eq!(settings.get(&LIMIT), 4096);
    assert!(settings.warnings()[0].ends_with("conf:1) is ignored; the nearest is eager_limit"));
}
