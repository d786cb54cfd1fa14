//! The report as one page. The page gets only data, and its script puts text in as text.

use serde_json::json;

use crate::ledger::{Ledger, Part};
use crate::profile::Device;
use crate::report::Report;

const TEMPLATE: &str = include_str!("page/page.html");

/// A snapshot knows nothing of the card, so this adds up to what was reserved.
fn ledger(device: &Device) -> Option<Ledger> {
    let mut ledger = Ledger::new(device.reserved_bytes);
    ledger.add(Part::Tensors, "tensors, at the end", device.allocated_bytes);
    ledger.add(Part::Idle, "reserved, but unallocated", u64::MAX);
    (device.reserved_bytes > 0).then_some(ledger)
}

impl Report {
    /// One self-contained page.
    pub fn to_html(&self) -> String {
        let failures = self.failures().iter().map(|failure| {
            json!({"title": failure.title(), "summary": failure.summary, "ledger": failure.ledger, "advice": failure.advice})
    });
        let devices = self.devices.iter().map(|device| {
            json!({"title": device.title(), "sections": device.sections(), "ledger": ledger(device), "charts": device.charts})
    });
        let host = self.host.iter().map(|diagnosis| {
            json!({"title": diagnosis.title(), "summary": diagnosis.summary, "rows": diagnosis.rows(), "advice": diagnosis.advice})
    });
        let data = json!({
                "verdict": self.verdict(),
                "gaps": self.gaps(),
                "failures": failures.collect::<Vec<_>>(),
                "host": host.collect::<Vec<_>>(),
                "devices": devices.collect::<Vec<_>>(),
        });
        // With no `<`, nothing in the data can end its script element. It goes in last, so that nothing
        // in it is taken for a placeholder.
        let data = data.to_string().replace('<', "\\u003c");
        TEMPLATE
            .replace("/* style */", include_str!("page/page.css"))
            .replace("/* script */", include_str!("page/page.js"))
            .replace("/* data */", &data)
    }
}
