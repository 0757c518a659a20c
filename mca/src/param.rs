//! Declaring a parameter.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use crate::{Interface, Kind, Selection, Value};

/// All that is known about a parameter before anyone sets it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Spec {
    /// The name, in lower case.
    pub name: &'static str,
    /// The default, as a user would write it.
    pub default: &'static str,
    /// The values that it takes.
    #[doc(hidden)]
    pub kind: Kind,
    /// What it does, in whole sentences.
    pub help: &'static str,
}

/// A parameter whose value reads as a `T`.
#[derive(Debug)]
pub struct Param<T> {
    /// The declaration, for the list of those to load.
    pub spec: Spec,
    pub(crate) read: fn(&Value) -> Option<T>,
}

type Text = &'static str;

/// Builds a `Param` that reads its value out of one variant of [`Value`].
macro_rules! param {
    ($name:ident, $default:expr, $kind:expr, $help:ident, $variant:ident) => {
        Param {
            spec: Spec { name: $name, default: $default, kind: $kind, help: $help },
            read: |value| match value {
                Value::$variant(inner) => Some(Clone::clone(inner)),
                _ => None,
            },
        }
    };
}

impl Param<bool> {
    /// Yes or no.
    pub const fn flag(name: Text, default: Text, help: Text) -> Self {
        param!(name, default, Kind::Flag, help, Flag)
    }
}

impl Param<Option<bool>> {
    /// Yes, no, or `auto`, which is the default and reads as `None`.
    pub const fn switch(name: Text, help: Text) -> Self {
        param!(name, "auto", Kind::Switch, help, Switch)
    }
}

impl Param<usize> {
    /// A count, or a size in bytes.
    pub const fn number(name: Text, default: Text, range: RangeInclusive<usize>, help: Text) -> Self {
        param!(name, default, Kind::Number(range), help, Number)
    }
}

impl Param<Option<usize>> {
    /// A number, or `auto`, which is the default and reads as `None`.
    pub const fn number_or_auto(name: Text, range: RangeInclusive<usize>, help: Text) -> Self {
        param!(name, "auto", Kind::NumberOrAuto(range), help, NumberOrAuto)
    }
}

impl Param<Duration> {
    /// A length of time.
    pub const fn duration(name: Text, default: Text, help: Text) -> Self {
        param!(name, default, Kind::Duration, help, Duration)
    }
}

impl Param<Text> {
    /// One of `choices`, of which the first is the default.
    pub const fn choice(name: Text, choices: &'static [Text], help: Text) -> Self {
        param!(name, choices[0], Kind::Choice(choices), help, Choice)
    }
}

impl Param<Selection> {
    /// Components to include or exclude. Each is listed as its name, then its aliases.
    #[doc(hidden)]
    pub const fn components(name: Text, known: &'static [&'static [Text]], help: Text) -> Self {
        param!(name, "", Kind::Components(known), help, Components)
    }
}

impl Param<Vec<PathBuf>> {
    /// One path, which may hold commas, or none.
    pub const fn path(name: Text, help: Text) -> Self {
        param!(name, "", Kind::Path, help, Paths)
    }

    /// Paths with commas between them.
    pub const fn paths(name: Text, help: Text) -> Self {
        param!(name, "", Kind::Paths, help, Paths)
    }
}

impl Param<Vec<String>> {
    /// Names with commas between them.
    pub const fn names(name: Text, help: Text) -> Self {
        param!(name, "", Kind::Names, help, Names)
    }
}

impl Param<Vec<Interface>> {
    /// Network interfaces, by name or by subnet.
    #[doc(hidden)]
    pub const fn interfaces(name: Text, help: Text) -> Self {
        param!(name, "", Kind::Interfaces, help, Interfaces)
    }
}
