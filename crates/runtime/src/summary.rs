//! What the user is told about spilling.

use vramp_base::Size;
use vramp_pager::Verdict;
use vramp_pool::Measure;

use crate::memory::Pager;

/// A job that is more than this many times slower gets a warning.
const TOLERABLE: f64 = 3.0;

/// The line for a job that has settled, and whether it is a warning.
pub(crate) fn settled(verdict: &Verdict) -> (String, bool) {
    let Verdict { slowdown, .. } = *verdict;
    let [needed, available, pinned] = [verdict.needed, verdict.available, verdict.pinned].map(Size);
    let line = format!(
        "the job needs {needed} and has {available}, so it takes about {slowdown:.2} times as long"
    );
    let cause = if pinned.0 > available.0 / 2 {
        format!(
            "{pinned} can't be paged, because the program or a library took the addresses. Only a \
             GPU with more room, or fewer such tensors, would help."
        )
    } else if verdict.uses_host_pages {
        "Some operators need more than the card has, and run on host memory. A smaller batch would help.".into()
    } else {
        format!(
            "It waits for the link, over which it fetches {} a second. More work for each weight, as \
             in a larger batch, or smaller weights would help.",
            Size(verdict.fetch_rate as u64),
        )
    };
    if slowdown > TOLERABLE { (format!("{line}. {cause}"), true) } else { (line, false) }
}

/// `None` if the job never spilled.
pub(crate) fn at_exit(pager: &mut Pager) -> Option<String> {
    let (totals, held) = (pager.totals(), pager.host().stats().lifetime_peak(Measure::HeldBytes));
    let slow = match totals.slow_operators {
        0 => String::new(),
        count => format!(", ran {count} operators on host memory"),
    };
    let recomputed = match totals.recomputed {
        0 => String::new(),
        bytes => format!(", recomputed {}", Size(bytes)),
    };
    (held > 0).then(|| {
        format!(
            "needed {}, and spilled to at most {} of host memory. It paged {} out and {} in{recomputed}{slow}. That cost {:.2} s",
            Size(totals.needed),
            Size(held),
            Size(totals.to_host),
            Size(totals.to_card),
            totals.lost.as_secs_f64(),
        )
    })
}
