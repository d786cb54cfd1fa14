//! A job's settings. Variables, command-line options and `vramp.install` all go through
//! [`Config::set`], and nothing else reads them.

use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::{OsStr, OsString};
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, PoisonError, RwLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::size::{Portion, Size};

/// Each is read from the variable `VRAMP_` and its name in capitals. Those marked true are passed
/// on to the job's children. The rest are about a reservation, which the children share.
const OPTIONS: [(&str, bool); 14] = [
    ("enable", true),
    ("force", true),
    ("quiet", true),
    ("record", true),
    ("spill", true),
    ("recompute", true),
    ("trial_workspace", true),
    ("reserve", false),
    ("limit", false),
    ("gpus", false),
    ("wait", false),
    ("headroom", false),
    ("queue", false),
    ("job", false),
];

#[derive(Clone, Debug)]
pub struct Config {
    /// Unset, vramp is on if any other setting needs it.
    pub enable: Option<bool>,
    /// Serve even where vramp would step aside.
    pub force: bool,
    pub quiet: bool,
    pub record: Option<PathBuf>,
    /// Of the host's memory. `All` is what the host can spare.
    pub spill: Option<Portion>,
    pub recompute: bool,
    pub trial_workspace: Option<Portion>,
    pub reserve: Option<Portion>,
    pub limit: Option<Portion>,
    pub gpus: Option<usize>,
    pub wait: Option<Duration>,
    /// Bytes set aside for each process's context and libraries, and left free by `all`.
    pub headroom: u64,
    /// Launchers see only those with the same text here. Tests use it to have a queue of their own.
    pub queue: String,
    pub job: Job,
    /// The options that have been set, as they were written.
    written: BTreeMap<&'static str, OsString>,
}

/// What a process has found out or set up, and tells its children. Users never set this.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    pub directory: Option<String>,
    /// The socket of the process that holds the reservation and keeps the limit.
    pub broker: Option<String>,
    /// Set when the reservation is on one of several visible GPUs.
    pub only_gpu: Option<u16>,
    /// A `spill`, and the bytes that it came to. A child starts when the job has taken host memory,
    /// and must not be refused for that.
    pub spill: Option<(Portion, u64)>,
    /// A child would only repeat the attempt to install vramp, and the message.
    pub declined: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("{name} is {value:?}: {reason}")]
pub struct ConfigError {
    /// The option or variable, as the user wrote it.
    pub name: String,
    value: OsString,
    reason: String,
}

impl Default for Config {
    fn default() -> Self {
        Config {
            enable: None,
            force: false,
            quiet: false,
            record: None,
            spill: None,
            recompute: true,
            trial_workspace: None,
            reserve: None,
            limit: None,
            gpus: None,
            wait: None,
            headroom: 1 << 30,
            queue: String::new(),
            job: Job::default(),
            written: BTreeMap::new(),
        }
    }
}

fn variable(option: &str) -> String {
    format!("VRAMP_{}", option.to_uppercase())
}

fn switch(text: &str) -> Result<bool, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("expected 1 or 0"),
    }
}

impl Config {
    /// An empty variable counts as unset.
    pub fn from_env() -> Result<Self, ConfigError> {
        let mut config = Config::default();
        for (option, _) in OPTIONS {
            let name = variable(option);
            if let Some(value) = std::env::var_os(&name).filter(|value| !value.is_empty()) {
                config.set(option, &value).map_err(|error| ConfigError { name, ..error })?;
            }
        }
        Ok(config)
    }

    pub fn set(&mut self, option: &str, value: &OsStr) -> Result<(), ConfigError> {
        self.parse(option, value).map_err(|reason| ConfigError {
            name: option.to_owned(),
            value: value.to_owned(),
            reason: reason.to_string(),
        })?;
        let passed_on = OPTIONS.iter().find(|&&known| known == (option, true));
        self.written.extend(passed_on.map(|&(name, _)| (name, value.to_owned())));
        Ok(())
    }

    fn parse(&mut self, option: &str, value: &OsStr) -> Result<(), Box<dyn Error>> {
        let text = &*value.to_string_lossy();
        match option {
            "enable" => self.enable = Some(switch(text)?),
            "force" => self.force = switch(text)?,
            "quiet" => self.quiet = switch(text)?,
            "record" => self.record = Some(value.into()),
            "spill" if text.trim().eq_ignore_ascii_case("auto") => self.spill = Some(Portion::All),
            "spill" => self.spill = Some(text.parse()?),
            "recompute" => self.recompute = switch(text)?,
            "trial_workspace" => self.trial_workspace = Some(text.parse()?),
            "reserve" => self.reserve = Some(text.parse()?),
            "limit" => self.limit = Some(text.parse()?),
            "gpus" => self.gpus = Some(text.trim().parse::<NonZeroU16>()?.get().into()),
            "wait" => self.wait = Some(humantime::parse_duration(text)?),
            "headroom" => self.headroom = text.parse::<Size>()?.0.min(1 << 50),
            "queue" => self.queue = text.to_owned(),
            "job" => self.job = serde_json::from_str(text)?,
            _ => return Err("there is no such setting".into()),
        }
        Ok(())
    }

    /// The host memory that each GPU may spill to, once that has been worked out.
    pub fn spill_bytes(&self) -> Option<u64> {
        self.job.spill.filter(|&(portion, _)| Some(portion) == self.spill).map(|(_, bytes)| bytes)
    }

    /// Whether the job was promised something that PyTorch's own allocator would not keep to.
    pub fn has_quota(&self) -> bool {
        self.reserve.is_some() || self.limit.is_some() || self.job.broker.is_some()
    }

    /// Whether any setting is one that only vramp can honour.
    pub fn needs_vramp(&self) -> bool {
        let is_tuned = self.spill.is_some() || self.trial_workspace.is_some();
        is_tuned || self.record.is_some() || self.has_quota()
    }

    /// What the environment of a child must have.
    pub fn variables(&self) -> Vec<(String, OsString)> {
        let job = serde_json::json!(self.job).to_string();
        let written = self.written.iter().map(|(option, value)| (variable(option), value.clone()));
        written.chain([(variable("job"), job.into())]).collect()
    }
}

static CURRENT: LazyLock<RwLock<Arc<Config>>> = LazyLock::new(RwLock::default);

/// This process's settings. They are the defaults until its entry point has called [`update`].
pub fn current() -> Arc<Config> {
    Arc::clone(&CURRENT.read().unwrap_or_else(PoisonError::into_inner))
}

pub fn update(change: impl FnOnce(&mut Config)) {
    change(Arc::make_mut(&mut CURRENT.write().unwrap_or_else(PoisonError::into_inner)));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(option: &str, value: &str) -> Result<Config, ConfigError> {
        let mut config = Config::default();
        config.set(option, value.as_ref()).map(|()| config)
    }

    #[test]
    fn a_switch_has_the_usual_spellings_and_no_other() {
        for (text, on) in [("1", true), ("True", true), ("on ", true), ("0", false), ("NO", false)]
        {
            assert_eq!(with("enable", text).unwrap().enable, Some(on), "{text}");
        }
        let error = with("enable", "ture").unwrap_err();
        assert_eq!(error.to_string(), "enable is \"ture\": expected 1 or 0");
    }

    #[test]
    fn children_get_settings_as_written_and_no_reservation_of_their_own() {
        let mut config = with("spill", "auto").unwrap();
        config.set("reserve", "1G".as_ref()).unwrap();
        let variables = config.variables();
        assert_eq!(variables[0], ("VRAMP_SPILL".into(), "auto".into()));
        assert_eq!((variables.len(), variables[1].0.as_str()), (2, "VRAMP_JOB"));
    }

    #[test]
    fn another_size_to_spill_is_checked_again() {
        let mut config = with("spill", "2G").unwrap();
        config.job.spill = Some((Portion::Bytes(2 << 30), 2 << 30));
        config.set("spill", "2048M".as_ref()).unwrap();
        assert!(config.spill_bytes().is_some());
        config.set("spill", "3G".as_ref()).unwrap();
        assert!(config.spill_bytes().is_none());
    }
}
