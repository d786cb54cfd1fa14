//! Everything that `vramp explain` found in its files.

use std::io::Read;

use serde::Serialize;
use serde::ser::SerializeStruct;
use vramp_trace::{Format, ReadError};

use crate::failure::Failure;
use crate::host::{self, Diagnosis};
use crate::log::Failures;
use crate::profile::{self, Device};

#[derive(Debug, Default)]
pub struct Report {
    pub(crate) failures: Failures,
    pub devices: Vec<Device>,
    pub host: Vec<Diagnosis>,
    /// How many of the files were logs, and how many held allocations.
    pub(crate) logs: usize,
    pub(crate) profiles: usize,
}

impl Report {
    /// Adds a log, a snapshot, a recording or a trace, gzipped or not.
    pub fn add(&mut self, name: &str, input: impl Read) -> Result<(), ReadError> {
        let (format, input) = vramp_trace::sniff(input)?;
        if format == Format::Text {
            self.logs += 1;
            return Ok(self.failures.scan(name, input, None)?);
        }
        self.profiles += 1;
        let profile = vramp_trace::read(format, input)?;
        for message in &profile.errors {
            self.failures.scan(name, message.as_bytes(), profile.rank)?;
        }
        self.devices.extend(profile::analyse(name, &profile));
        self.host.extend(host::analyse(name, &profile.host));
        Ok(())
    }

    pub fn failures(&self) -> &[Failure] {
        &self.failures.listed
    }

    /// One self-contained page.
    pub fn to_html(&self) -> String {
        crate::html::page(self)
    }
}

impl Serialize for Report {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut report = serializer.serialize_struct("Report", 5)?;
        report.serialize_field("verdict", &self.verdict())?;
        report.serialize_field("failures", &self.failures.listed)?;
        report.serialize_field("unlisted_failures", &self.failures.unlisted)?;
        report.serialize_field("devices", &self.devices)?;
        report.serialize_field("host", &self.host)?;
        report.end()
    }
}
