//! Everything that `vramp explain` found in its files.

use std::io::Read;

use serde::Serialize;
use serde::ser::SerializeStruct;
use vramp_trace::{Format, ReadError};

use crate::host::{self, Diagnosis};
use crate::log::{Failure, Failures};
use crate::profile::{self, Device};

#[derive(Debug, Default)]
pub struct Report {
    pub(crate) failures: Failures,
    pub devices: Vec<Device>,
    pub host: Vec<Diagnosis>,
    /// The recordings that stop before their end.
    pub(crate) cut_off: Vec<String>,
    pub unreadable: Vec<Unreadable>,
    /// How many of the files were logs, and how many held allocations.
    pub(crate) logs: usize,
    pub(crate) profiles: usize,
}

/// A file that the report leaves out.
#[derive(Debug, Serialize)]
pub struct Unreadable {
    pub file: String,
    pub error: String,
}

impl Report {
    /// Adds a log, a snapshot, a recording or a trace, gzipped or not.
    pub fn add(&mut self, name: &str, input: impl Read) -> Result<(), ReadError> {
        let (format, input) = vramp_trace::sniff(input)?;
        if format == Format::Text {
            self.failures.scan(name, input, None)?;
            self.logs += 1;
            return Ok(());
        }
        let profile = vramp_trace::read(format, input)?;
        self.profiles += 1;
        self.cut_off.extend(profile.cut_off.then(|| name.to_owned()));
        for message in &profile.errors {
            self.failures.scan(name, message.as_bytes(), profile.rank)?;
        }
        self.devices.extend(profile::analyse(name, &profile));
        self.host.extend(host::analyse(name, &profile.host));
        Ok(())
    }

    /// Whether no file has been read.
    pub fn is_empty(&self) -> bool {
        self.logs + self.profiles == 0
    }

    pub fn failures(&self) -> &[Failure] {
        &self.failures.listed
    }
}

impl Serialize for Report {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut report = serializer.serialize_struct("Report", 7)?;
        report.serialize_field("verdict", &self.verdict())?;
        report.serialize_field("failures", &self.failures.listed)?;
        report.serialize_field("unlisted_failures", &self.failures.unlisted)?;
        report.serialize_field("devices", &self.devices)?;
        report.serialize_field("host", &self.host)?;
        report.serialize_field("cut_off_files", &self.cut_off)?;
        report.serialize_field("unreadable_files", &self.unreadable)?;
        report.end()
    }
}
