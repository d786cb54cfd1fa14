//! A report in words. The page uses the same sentences.

use std::fmt::{self, Write};

use vramp_base::{Size, printable};

use crate::failure::Kind;
use crate::log::Failure;
use crate::profile::{Device, Leak, Share};
use crate::report::Report;

const WIDTH: usize = 100;
/// With more GPUs than this, only those that stand out are described in full.
const MOST_IN_FULL: usize = 2;

/// A heading, and the lines of source under it.
#[derive(serde::Serialize)]
pub(crate) struct Section {
    heading: String,
    rows: Vec<(String, String)>,
}

fn section(heading: String, shares: &[Share]) -> Section {
    let row = |share: &Share| (Size(share.bytes).to_string(), share.site.to_string());
    Section { heading, rows: shares.iter().map(row).collect() }
}

impl Failure {
    pub(crate) fn title(&self) -> String {
        let mut title = String::from(match self.kind {
            Kind::CudaOom => "CUDA out of memory",
            Kind::HipOom => "HIP out of memory",
            Kind::XpuOom => "XPU out of memory",
            Kind::MpsOom => "MPS out of memory",
            Kind::CudaRuntimeOom => "The CUDA runtime ran out of memory",
            Kind::LibraryAllocFailed => "A GPU library failed",
            Kind::HostOom => "Host memory",
            Kind::ShmExhausted => "Shared memory",
            Kind::WindowsCommitLimit => "Windows' commit limit",
        });
        let _ = write!(title, " ({}:{}", self.file, self.line);
        if self.count > 1 {
            let _ = write!(title, ", seen {} times", self.count);
        }
        let _ = match (self.ranks.len(), self.ranks.first()) {
            (1, Some(rank)) => write!(title, ", on rank {rank})"),
            (2.., _) => write!(title, ", on {} ranks)", self.ranks.len()),
            _ => write!(title, ")"),
        };
        title
    }
}

impl Device {
    pub(crate) fn title(&self) -> String {
        let rank = self.rank.map(|rank| format!("rank {rank}, ")).unwrap_or_default();
        format!("{}: {rank}GPU {}", self.file, self.index)
    }

    pub(crate) fn sections(&self) -> Vec<Section> {
        let mut sections = Vec::new();
        let mut say = |text: String, shares: &[Share]| sections.push(section(text, shares));
        if self.cut_off {
            say("The recording stops early: the job was killed, or is still running.".into(), &[]);
        }
        if self.reserved_bytes > 0 {
            let (reserved, allocated) = (Size(self.reserved_bytes), Size(self.allocated_bytes));
            let when = if self.cut_off { "At the last reading" } else { "At the end" };
            say(format!("{when}, {reserved} was reserved and {allocated} allocated."), &[]);
        }
        let (peak, steps) = (Size(self.peak_live_bytes), self.steps);
        let inferred = if self.steps_inferred { " (inferred from repeating stacks)" } else { "" };
        let when = match self.peak_step {
            _ if self.events == 0 => {
                format!("There is no history, so this is what was live then, {peak}:")
            }
            Some(step) if step == steps => {
                format!("Live memory peaked at {peak}, after the last of {steps} steps{inferred}:")
            }
            Some(step) => format!(
                "Live memory peaked at {peak}, in step {step} of 0 to {}{inferred}:",
                steps - 1
            ),
            None => format!("Live memory peaked at {peak}:"),
        };
        say(when, &self.at_peak);
        if let Some(excess) = &self.excess {
            let typical = Size(excess.typical_peak_bytes);
            let how = excess.larger_by.map_or("That one also had:".into(), |factor| {
                format!(
                    "That one had the same tensors {factor:.2} times as large, as from a larger \
                     batch or longer input:"
                )
            });
            say(format!("A typical step peaks at {typical}. {how}"), &excess.sites);
        } else if steps > 1 {
            say("The steps all peak about alike.".into(), &[]);
        }
        if !self.lingering.is_empty() {
            say(
                "These linger from one step into the peak of the next. Delete them sooner:".into(),
                &self.lingering,
            );
        }
        let row = |leak: &Leak| {
            (
                Size(leak.bytes).to_string(),
                format!("{}, growing {} a step", leak.site, Size(leak.bytes_per_step)),
            )
        };
        let heading = match self.leaks.len() {
            0 if steps < 3 => {
                "Leaks can't be judged: that takes a history of at least 3 steps, with stacks."
            }
            0 => "No leak.",
            _ => "Leaks. Tensors from these lines pile up, step after step:",
        };
        sections.push(Section {
            heading: heading.into(),
            rows: self.leaks.iter().take(10).map(row).collect(),
        });
        sections
    }
}

impl Report {
    /// The one sentence to read first.
    pub(crate) fn verdict(&self) -> String {
        // A death ended the job, so it comes before anything that only might have.
        if let Some(death) = self.host.iter().find(|diagnosis| diagnosis.is_death()) {
            return death.summary.clone();
        }
        let leak =
            self.devices.iter().flat_map(|device| &device.leaks).max_by_key(|leak| leak.bytes);
        match (leak, self.failures().first(), self.highest()) {
            (Some(leak), ..) => {
                format!("Memory leaks by {} a step, from {}.", Size(leak.bytes_per_step), leak.site)
            }
            (_, Some(failure), _) => failure.summary.clone(),
            (.., Some(device)) => format!(
                "Live memory peaked at {}, in {}{}.",
                Size(device.peak_live_bytes),
                device.title(),
                if self.cut_off.is_empty() { "" } else { ", as far as was recorded" }
            ),
            _ if !self.host.is_empty() => self.host[0].summary.clone(),
            _ if !self.cut_off.is_empty() => {
                "The recording stops early, so the job's use of GPU memory is unknown.".into()
            }
            _ if !self.unreadable.is_empty() => {
                "The files that could be read show no memory failure and no GPU memory.".into()
            }
            _ if self.logs > 0 => "There is no memory failure in this text.".into(),
            _ => "No GPU memory was in use.".into(),
        }
    }

    /// What the report can't know, in a sentence for each file.
    pub(crate) fn gaps(&self) -> Vec<String> {
        let cut_off = self.cut_off.iter().map(|file| {
            format!(
                "{file} stops early: its process was killed, is still running, or could not write."
            )
        });
        let unreadable =
            self.unreadable.iter().map(|it| format!("{} is left out: {}.", it.file, it.error));
        cut_off.chain(unreadable).collect()
    }

    fn highest(&self) -> Option<&Device> {
        self.devices.iter().rev().max_by_key(|device| device.peak_live_bytes)
    }
}

fn paragraph(f: &mut fmt::Formatter<'_>, lead: &str, text: &str) -> fmt::Result {
    let indent = " ".repeat(lead.len());
    let options = textwrap::Options::new(WIDTH).initial_indent(lead).subsequent_indent(&indent);
    let options = options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
    write!(f, "\n{}", textwrap::fill(&printable(text), options))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut gap = "";
        let gaps = self.gaps();
        if self.profiles > 0 || self.failures().is_empty() || !gaps.is_empty() {
            write!(f, "{}", printable(&self.verdict()))?;
            gaps.iter().try_for_each(|line| write!(f, "\n{}", printable(line)))?;
            gap = "\n\n";
        }
        for failure in self.failures() {
            write!(f, "{}{}", std::mem::replace(&mut gap, "\n\n"), printable(&failure.title()))?;
            paragraph(f, "", &failure.summary)?;
            if let Some(ledger) = &failure.ledger {
                write!(f, "\n\n{ledger}\n")?;
            }
            failure.advice.iter().try_for_each(|line| paragraph(f, "- ", line))?;
        }
        if self.failures.unlisted > 0 {
            write!(f, "\n\n{} more messages are not listed.", self.failures.unlisted)?;
        }
        for diagnosis in &self.host {
            write!(f, "\n\n{}", printable(&diagnosis.title()))?;
            paragraph(f, "", &diagnosis.summary)?;
            diagnosis.rows().iter().try_for_each(|(size, who)| write!(f, "\n{size:>13}  {who}"))?;
            diagnosis.advice.iter().try_for_each(|line| paragraph(f, "- ", line))?;
        }
        let leakiest = self
            .devices
            .iter()
            .filter_map(|d| Some((d, d.leaks.first()?.bytes)))
            .max_by_key(|&(_, bytes)| bytes);
        let chosen = [self.highest(), leakiest.map(|(device, _)| device)];
        let is_in_full = |device: &&Device| {
            self.devices.len() <= MOST_IN_FULL
                || chosen.iter().flatten().any(|&d| std::ptr::eq(d, *device))
        };
        if self.devices.len() > MOST_IN_FULL {
            write!(f, "\n\n    peak live        leaked")?;
            for device in &self.devices {
                let leaked = Size(device.leaks.iter().map(|leak| leak.bytes).sum());
                write!(
                    f,
                    "\n{:>13} {leaked:>13}  {}",
                    Size(device.peak_live_bytes),
                    printable(&device.title())
                )?;
            }
        }
        for device in self.devices.iter().filter(is_in_full) {
            write!(f, "\n\n{}", printable(&device.title()))?;
            for Section { heading, rows } in device.sections() {
                paragraph(f, "", &heading)?;
                rows.iter()
                    .try_for_each(|(size, site)| write!(f, "\n{size:>13}  {}", printable(site)))?;
            }
        }
        Ok(())
    }
}
