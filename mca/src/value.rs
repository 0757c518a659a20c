//! The syntax of values: Open MPI's, except that garbage is refused and not read as zero.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

const SIZE_UNITS: [(char, u32); 3] = [('g', 30), ('m', 20), ('k', 10)];
const TIME_UNITS: [(&str, f64); 5] = [("us", 1e-6), ("ms", 1e-3), ("s", 1.0), ("min", 60.0), ("h", 3600.0)];
/// Keeps `Instant + Duration` from overflowing anywhere.
const LONGEST: Duration = Duration::from_secs(10_000 * 3600);

/// The values that a parameter takes. `Display` describes them to a user.
#[derive(Debug)]
pub enum Kind {
    /// Yes or no.
    Flag,
    /// Yes, no or `auto`.
    Switch,
    /// A decimal, octal or hexadecimal integer, with an optional binary `k`, `m` or `g`.
    Number(RangeInclusive<usize>),
    /// The same, or `auto`.
    NumberOrAuto(RangeInclusive<usize>),
    /// A number and a unit of time.
    Duration,
    /// One of these words.
    Choice(&'static [&'static str]),
    /// A list of these components, each given as its name and then its aliases.
    Components(&'static [&'static [&'static str]]),
    /// One path, or none.
    Path,
    /// Paths with commas between them.
    Paths,
    /// Names that only their user can check, with commas between them.
    Names,
    /// Network interfaces and subnets, with commas between them.
    Interfaces,
}

/// A value that has passed its [`Kind`]'s checks. `Display` gives text that parses back to it.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "each variant is the value of the `Kind` of that name")]
pub enum Value {
    Flag(bool),
    Switch(Option<bool>),
    Number(usize),
    NumberOrAuto(Option<usize>),
    Duration(Duration),
    Choice(&'static str),
    Components(Selection),
    Paths(Vec<PathBuf>),
    Names(Vec<String>),
    Interfaces(Vec<Interface>),
}

/// One item of a list of interfaces.
#[derive(Clone, Debug, PartialEq)]
pub enum Interface {
    /// The one of this name, in any letter case.
    Named(String),
    /// Those with an address in this subnet. A bare address is a subnet of one.
    Within(IpNet),
}

/// A component list: `a,b` allows only those, `^a,b` all but those, and an empty list all.
#[derive(Clone, Debug, PartialEq)]
pub struct Selection {
    exclude: bool,
    names: Vec<&'static str>,
}

impl Selection {
    /// Whether the component may be used.
    pub fn allows(&self, name: &str) -> bool {
        self.names.is_empty() || self.names.contains(&name) != self.exclude
    }

    /// The components that the user asked for by name.
    pub fn required(&self) -> &[&'static str] {
        if self.exclude { &[] } else { &self.names }
    }
}

impl Kind {
    pub(crate) fn parse(&self, text: &str) -> Option<Value> {
        let text = unquote(text.trim());
        let lower = text.to_ascii_lowercase();
        Some(match self {
            Self::Flag => Value::Flag(flag(&lower)?),
            Self::Switch if lower == "auto" || lower == "-1" => Value::Switch(None),
            Self::Switch => Value::Switch(Some(flag(&lower)?)),
            Self::Number(range) => Value::Number(number(&lower).filter(|n| range.contains(n))?),
            Self::NumberOrAuto(_) if lower == "auto" || lower == "-1" => Value::NumberOrAuto(None),
            Self::NumberOrAuto(range) => Value::NumberOrAuto(Some(number(&lower).filter(|n| range.contains(n))?)),
            Self::Duration => Value::Duration(duration(&lower)?),
            Self::Choice(choices) => Value::Choice(choices.iter().find(|c| **c == lower)?),
            Self::Components(known) => Value::Components(selection(&lower, known)?),
            Self::Path => Value::Paths(Vec::from_iter((!text.is_empty()).then(|| text.into()))),
            Self::Paths => Value::Paths(items(text).map(PathBuf::from).collect()),
            Self::Names => Value::Names(items(text).map(String::from).collect()),
            Self::Interfaces => Value::Interfaces(items(text).map(interface).collect::<Option<_>>()?),
        })
    }
}

pub(crate) fn unquote(text: &str) -> &str {
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).map_or(text, str::trim)
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

fn flag(text: &str) -> Option<bool> {
    match text {
        "true" | "t" | "yes" | "y" | "enabled" | "on" => Some(true),
        "false" | "f" | "no" | "n" | "disabled" | "off" => Some(false),
        _ => text.parse::<i64>().ok().map(|n| n != 0),
    }
}

fn number(text: &str) -> Option<usize> {
    let scaled = SIZE_UNITS.iter().find_map(|&(unit, shift)| {
        let short = text.strip_suffix("ib").or_else(|| text.strip_suffix('b')).unwrap_or(text);
        Some((short.strip_suffix(unit)?.trim_end(), shift))
    });
    let (digits, shift) = scaled.unwrap_or((text, 0));
    let (digits, radix) = match digits.strip_prefix("0x") {
        Some(hex) => (hex, 16),
        None if digits.starts_with('0') => (digits, 8),
        None => (digits, 10),
    };
    usize::from_str_radix(digits, radix).ok()?.checked_mul(1 << shift)
}

fn duration(text: &str) -> Option<Duration> {
    if text == "0" {
        return Some(Duration::ZERO);
    }
    let (count, seconds) = TIME_UNITS.iter().find_map(|(unit, seconds)| Some((text.strip_suffix(unit)?, seconds)))?;
    let count: f64 = count.trim_end().parse().ok()?;
    Duration::try_from_secs_f64(count * seconds).ok().filter(|time| *time <= LONGEST)
}

fn selection(text: &str, known: &[&[&'static str]]) -> Option<Selection> {
    let list = text.strip_prefix('^');
    let names = items(list.unwrap_or(text))
        .map(|item| Some(known.iter().find(|spellings| spellings.contains(&item))?[0]))
        .collect::<Option<_>>()?;
    Some(Selection { exclude: list.is_some(), names })
}

fn interface(text: &str) -> Option<Interface> {
    let subnet = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    let is_name =
        text.contains(char::is_alphabetic) && !text.contains(|c: char| "/^\"'".contains(c) || c.is_whitespace());
    subnet.ok().map(Interface::Within).or_else(|| is_name.then(|| Interface::Named(text.into())))
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => name.fmt(f),
            Self::Within(subnet) => subnet.fmt(f),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag => write!(f, "true or false"),
            Self::Switch => write!(f, "auto, true or false"),
            Self::Number(range) => {
                write!(f, "a number from {} to {}", Value::Number(*range.start()), Value::Number(*range.end()))
            }
            Self::NumberOrAuto(range) => write!(f, "auto, or {}", Self::Number(range.clone())),
            Self::Duration => write!(f, "a time with its unit (us, ms, s, min or h)"),
            Self::Choice(choices) => write!(f, "one of {}", choices.join(", ")),
            Self::Components(known) => {
                let names: Vec<_> = known.iter().map(|spellings| spellings[0]).collect();
                write!(f, "a list from {}; a leading ^ excludes them", names.join(", "))
            }
            Self::Path => write!(f, "a path"),
            Self::Paths => write!(f, "paths with commas between them"),
            Self::Names => write!(f, "names with commas between them"),
            Self::Interfaces => {
                write!(f, "interface names and subnets with commas between them, as in eth0,10.1.0.0/16")
            }
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(on) | Self::Switch(Some(on)) => write!(f, "{on}"),
            Self::Switch(None) | Self::NumberOrAuto(None) => write!(f, "auto"),
            Self::Number(n) | Self::NumberOrAuto(Some(n)) => {
                match SIZE_UNITS.iter().find(|(_, shift)| *n > 0 && n.trailing_zeros() >= *shift) {
                    Some((unit, shift)) => write!(f, "{}{unit}", n >> shift),
                    None => write!(f, "{n}"),
                }
            }
            Self::Duration(time) => match time.as_micros() {
                us if us % 1_000_000 == 0 => write!(f, "{}s", us / 1_000_000),
                us if us % 1000 == 0 => write!(f, "{}ms", us / 1000),
                us => write!(f, "{us}us"),
            },
            Self::Choice(word) => write!(f, "{word}"),
            Self::Components(list) => write!(f, "{}{}", if list.exclude { "^" } else { "" }, list.names.join(",")),
            Self::Paths(paths) => {
                let paths: Vec<_> = paths.iter().map(|path| path.to_string_lossy()).collect();
                write!(f, "{}", paths.join(","))
            }
            Self::Names(names) => write!(f, "{}", names.join(",")),
            Self::Interfaces(list) => {
                write!(f, "{}", list.iter().map(Interface::to_string).collect::<Vec<_>>().join(","))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(kind: &Kind, accepted: &[(&str, &str)], refused: &[&str]) {
        for (text, shown) in accepted {
            let value = kind.parse(text).unwrap_or_else(|| panic!("{text:?} was refused"));
            assert_eq!(value.to_string(), *shown);
            assert_eq!(kind.parse(shown), Some(value));
        }
        for text in refused {
            assert_eq!(kind.parse(text), None, "{text:?}");
        }
    }

    #[test]
    fn numbers() {
        check(
            &Kind::Number(0..=1 << 30),
            &[("0", "0"), ("16K", "16k"), ("16 KiB", "16k"), ("0x1b", "27"), ("010", "8"), ("'1024m'", "1g")],
            &["", "k", "-1", "1.5k", "1,024", "09", "2g", "99999999999999999999", "17179869184g"],
        );
    }

    #[test]
    fn flags() {
        check(&Kind::Flag, &[("YES", "true"), ("-1", "true"), ("disabled", "false")], &["", "auto"]);
        check(&Kind::Switch, &[("-1", "auto"), ("0", "false"), ("y", "true")], &["maybe"]);
        check(&Kind::NumberOrAuto(0..=9), &[("Auto", "auto"), ("-1", "auto"), ("0", "0")], &["10", "yes"]);
    }

    #[test]
    fn durations() {
        check(
            &Kind::Duration,
            &[("0", "0s"), ("1.5 s", "1500ms"), ("2min", "120s"), ("7us", "7us")],
            &["5", "-1s", "nans", "1e30s"],
        );
    }

    #[test]
    fn interfaces() {
        check(
            &Kind::Interfaces,
            &[("\"eth0, 10.1.0.0/16\"", "eth0,10.1.0.0/16"), ("10.0.0.1,FD00::/8", "10.0.0.1/32,fd00::/8"), ("", "")],
            &["eth0 eth1", "10.1.0.0/33", "10.1.0", "^lo"],
        );
    }

    #[test]
    fn components() {
        let kind = Kind::Components(&[&["self"], &["sm", "vader"]]);
        check(&kind, &[("Self, vader", "self,sm"), ("^sm", "^sm"), ("", "")], &["self,^sm", "shm"]);
        let Some(Value::Components(list)) = kind.parse("^vader") else { panic!() };
        assert!(list.allows("self") && !list.allows("sm") && list.required().is_empty());
    }
}
