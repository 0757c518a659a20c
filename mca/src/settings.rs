//! The value that each parameter ends up with.

use crate::{Assignment, Error, Level, Param, Sources, Spec, Value};

/// How much of a user's text a message repeats.
const QUOTED_CHARS: usize = 80;

/// One parameter and its value.
#[derive(Clone, Debug)]
pub struct Setting {
    /// The declaration.
    pub spec: &'static Spec,
    /// The value in force.
    pub value: Value,
    /// Where it was set, unless it is the default.
    pub origin: Option<String>,
}

/// A checked value for every parameter.
#[derive(Clone, Debug)]
pub struct Settings {
    settings: Vec<Setting>,
    warnings: Vec<String>,
}

impl Settings {
    /// Reads `sources`. Only the assignment that wins is checked, so a user can get past a bad
    /// value in a file that is not theirs.
    #[doc(hidden)]
    pub fn load(specs: &[&'static Spec], sources: &Sources) -> Result<Self, Error> {
        let assignments = sources.gather()?;
        let mut warnings: Vec<_> = assignments
            .iter()
            .filter(|assignment| specs.iter().all(|spec| spec.name != assignment.name))
            .map(|unknown| warn_unknown(unknown, specs))
            .chain(sources.warnings.iter().cloned())
            .collect();
        let mut settings = Vec::new();
        for &spec in specs {
            let mut candidates = assignments.iter().rev().filter(|a| a.name == spec.name);
            let winner = candidates.next();
            if let Some(fixed) = winner.filter(|a| a.level == Level::Override)
                && let Some(lost) = candidates.find(|a| a.level != Level::Override)
            {
                warnings.push(format!("{} (set by {}) is ignored: {} fixes it", spec.name, lost.origin, fixed.origin));
            }
            warnings.extend(winner.and_then(|winner| winner.warning.clone()));
            settings.push(check(spec, winner)?);
        }
        settings.sort_by_key(|setting| setting.spec.name);
        Ok(Self { settings, warnings })
    }

    /// The value of `param`.
    ///
    /// # Panics
    /// If `param` was not among those loaded.
    pub fn get<T>(&self, param: &Param<T>) -> T {
        let setting = self.settings.iter().find(|setting| setting.spec.name == param.spec.name);
        setting
            .and_then(|setting| (param.read)(&setting.value))
            .unwrap_or_else(|| panic!("{} was not loaded", param.spec.name))
    }

    /// Every parameter, by name.
    #[doc(hidden)]
    pub fn iter(&self) -> impl Iterator<Item = &Setting> {
        self.settings.iter()
    }

    /// Assignments that had no effect. The caller shows them, once per job.
    #[doc(hidden)]
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

fn check(spec: &'static Spec, winner: Option<&Assignment>) -> Result<Setting, Error> {
    let text = winner.map_or(spec.default, |assignment| &assignment.text);
    let origin = winner.map(|assignment| assignment.origin.clone());
    match spec.kind.parse(text) {
        Some(value) => Ok(Setting { spec, value, origin }),
        None => Err(Error::BadValue {
            name: spec.name,
            text: shorten(text),
            origin: origin.unwrap_or_else(|| "default".into()),
            expected: spec.kind.to_string(),
        }),
    }
}

fn warn_unknown(unknown: &Assignment, specs: &[&'static Spec]) -> String {
    let name = shorten(&unknown.name);
    let nearest = specs.iter().map(|spec| spec.name).min_by_key(|real| strsim::osa_distance(real, &name));
    format!(
        "unknown parameter {name:?} (set by {}) is ignored; the nearest is {}",
        unknown.origin,
        nearest.unwrap_or("none")
    )
}

fn shorten(text: &str) -> String {
    text.chars().take(QUOTED_CHARS).collect()
}
