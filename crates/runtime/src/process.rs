//! All that vramp keeps for one process.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, Once, OnceLock};
use std::time::Duration;

use vramp_base::job::{self, Milestone};
use vramp_base::{Size, config, message};
use vramp_cuda::CudaDevice;
use vramp_explain::Card;
use vramp_pool::{Device, Gpu, Measure, Pool};
use vramp_trace::recording::{StepSource, Writer};

use crate::error::Error;
use crate::gpu::VrampGpu;
use crate::page_source::PageSource;
use crate::quota::Quota;
use crate::recording::{Recorder, StackSource};
use crate::share::{Imports, Offers};
use crate::summary;
use crate::torch::storages::{TorchStorages, VrampStorages};
use crate::{fork, ledger};

/// PyTorch is built for at most this many.
const MOST_GPUS: usize = 128;

/// What has been recorded reaches the file this often, however the process ends.
const FLUSH: Duration = Duration::from_millis(250);

pub static PROCESS: Process = Process {
    gpus: [const { OnceLock::new() }; MOST_GPUS],
    opening: Mutex::new(Opening { quotas: BTreeMap::new(), captures: 0 }),
    stepped_aside: OnceLock::new(),
    storages: OnceLock::new(),
    recorder: Recorder::new(),
    flusher: Once::new(),
    offers: Offers::new(),
    imports: Imports::new(),
};

pub struct Process {
    gpus: [OnceLock<&'static VrampGpu>; MOST_GPUS],
    opening: Mutex<Opening>,
    stepped_aside: OnceLock<String>,
    /// Set once the operator hook is in place.
    pub(crate) storages: OnceLock<&'static VrampStorages>,
    pub(crate) recorder: Recorder,
    flusher: Once,
    pub(crate) offers: Offers,
    pub(crate) imports: Imports,
}

/// Its lock is held while a GPU is opened, and while all of them are changed.
struct Opening {
    /// Of the GPUs that have no pool yet.
    quotas: BTreeMap<Gpu, Quota>,
    /// Captures under way on any GPU. One forbids event queries in every thread of the process.
    captures: usize,
}

impl Opening {
    /// `None` if the job has no reservation and no limit.
    fn take_quota(&mut self, device: &CudaDevice) -> Result<Option<Quota>, Error> {
        let (joined, config) = (self.quotas.remove(&device.gpu()), config::current());
        let (None, Some(broker)) = (&joined, &config.job.broker) else { return Ok(joined) };
        match Quota::join(broker, device) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                message::print_once(
                    "the launcher has gone, so this process has no reservation and no limit",
                );
                Ok(None)
            }
            quota => quota.map(Some).map_err(|error| Error::Quota(error.to_string())),
        }
    }
}

/// The process's rank in a distributed job.
fn rank() -> Option<u32> {
    std::env::var("RANK").ok()?.parse().ok()
}

impl Process {
    fn opening(&self) -> Result<MutexGuard<'_, Opening>, Error> {
        fork::refuse_in_child()?;
        Ok(self.opening.lock()?)
    }

    #[inline]
    pub(crate) fn gpu(&self, index: Gpu) -> Option<&'static VrampGpu> {
        self.gpus.get(usize::from(index))?.get().copied()
    }

    pub(crate) fn gpus(&self) -> impl Iterator<Item = &'static VrampGpu> {
        self.gpus.iter().filter_map(|gpu| gpu.get().copied()).filter(|_| !fork::is_child())
    }

    /// Leaves every GPU that has no pool yet to PyTorch's allocator. The first allocation says why.
    pub fn step_aside(&self, cause: &str) {
        self.stepped_aside.get_or_init(|| cause.into());
    }

    /// Returns `None`, having said why, if this GPU must be left to PyTorch's allocator. In a job
    /// with a reservation or a limit, that is a failure.
    pub(crate) fn open(&'static self, index: Gpu) -> Result<Option<&'static VrampGpu>, Error> {
        fork::watch();
        let mut opening = self.opening()?;
        let decline = |cause: &str| {
            if config::current().job.broker.is_some() {
                return Err(Error::Quota(cause.into()));
            }
            message::decline(cause);
            Ok(None)
        };
        let cuda = match (self.stepped_aside.get(), CudaDevice::open(index)) {
            (Some(cause), _) => return decline(cause),
            (None, Err(cause)) => return decline(&cause.to_string()),
            (None, Ok(cuda)) => cuda,
        };
        let quota = opening.take_quota(&cuda)?;
        let gpu: &VrampGpu = match Pool::new(PageSource::new(cuda, quota)) {
            Ok(pool) => Box::leak(Box::new(VrampGpu::new(pool))),
            Err(error) => {
                return decline(&format!(
                    "reserving addresses for GPU {index} failed with {error} (raise `ulimit -v`)"
                ));
            }
        };
        self.start_paging_on(gpu)?;
        gpu.lock()?.memory.set_capturing(opening.captures > 0)?;
        self.gpus[usize::from(index)].get_or_init(|| gpu);
        job::reach(Milestone::Serving);
        Ok(Some(gpu))
    }

    /// Call when the operator hook is in place, and again whenever `--spill` has changed.
    pub(crate) fn start_paging(
        &'static self,
        storages: &'static VrampStorages,
    ) -> Result<(), Error> {
        let opening = self.opening()?;
        self.storages.get_or_init(|| storages);
        self.gpus().try_for_each(|gpu| {
            self.start_paging_on(gpu)?;
            Ok(gpu.lock()?.memory.set_capturing(opening.captures > 0)?)
        })
    }

    fn start_paging_on(&'static self, gpu: &VrampGpu) -> Result<(), Error> {
        let (Some(storages), Some(bytes)) = (self.storages.get(), config::current().spill_bytes())
        else {
            return Ok(());
        };
        let memory = &mut gpu.lock()?.memory;
        if let Some(pager) = memory.pager() {
            pager.host_mut().set_cap(bytes);
            return Ok(());
        }
        // It gets addresses for all of the host's memory, so that its share can be raised later.
        let capacity = vramp_system::spare::host_size().max(bytes);
        let host =
            CudaDevice::open_on_host(gpu.index, capacity, vramp_system::spare::host_to_spare);
        match host.and_then(|host| Ok(Pool::new(host)?)) {
            Ok(mut host) => {
                host.set_cap(bytes);
                gpu.host_addresses.get_or_init(|| host.addresses());
                memory.card().gpus()[1..].iter().try_for_each(|&peer| host.add_peer(peer))?;
                memory.start_paging(host, TorchStorages::new(storages, &self.recorder));
                if let Some(pager) = memory.pager().filter(|_| !config::current().recompute) {
                    pager.forget_recipes(true);
                }
            }
            Err(cause) => {
                message::print_once(&format!("can't spill from GPU {}: {cause}", gpu.index))
            }
        }
        Ok(())
    }

    /// Counts a capture in or out. On return, no GPU is in the middle of a call that would ruin one.
    pub(crate) fn count_capture(&self, begins: bool) -> Result<(), Error> {
        let mut opening = self.opening()?;
        opening.captures =
            if begins { opening.captures + 1 } else { opening.captures.saturating_sub(1) };
        self.gpus()
            .try_for_each(|gpu| Ok(gpu.lock()?.memory.set_capturing(opening.captures > 0)?))
    }

    /// Runs `body` unless a capture is under way, and keeps one from beginning meanwhile.
    pub(crate) fn outside_capture(
        &self,
        body: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let opening = self.opening()?;
        if opening.captures == 0 { body() } else { Ok(()) }
    }

    /// Runs `body` on a GPU's quota, joining first if need be. `None` if the job has none.
    fn with_quota<T>(
        &self,
        index: Gpu,
        body: impl FnOnce(&mut Quota) -> T,
    ) -> Result<Option<T>, Error> {
        fork::watch();
        let mut opening = self.opening()?;
        if let Some(gpu) = self.gpu(index) {
            return Ok(gpu.lock()?.memory.source().quota.as_mut().map(body));
        }
        let device = CudaDevice::open(index).map_err(|cause| Error::Quota(cause.to_string()))?;
        let quota = opening.take_quota(&device)?;
        Ok(quota.map(|quota| body(opening.quotas.entry(index).or_insert(quota))))
    }

    /// Returns the idle reserved bytes, and the room that the limit leaves beyond them. The first
    /// call makes room for this process's context, so it should come just before that is created.
    pub fn quota_status(&self, index: Gpu) -> Result<Option<(u64, u64)>, Error> {
        Ok(self.with_quota(index, Quota::look)?.map(|status| (status.idle, status.room)))
    }

    /// Returns false if there is no reservation, or no room for it to grow.
    pub fn resize_reservation(&self, index: Gpu, bytes: u64) -> Result<bool, Error> {
        Ok(self.with_quota(index, |quota| quota.resize(bytes))? == Some(true))
    }

    pub(crate) fn card(&self, gpu: &VrampGpu) -> Result<Card, Error> {
        ledger::read(gpu, rank())
    }

    /// The cards that this process has used.
    pub fn cards(&self) -> Result<Vec<Card>, Error> {
        fork::refuse_in_child()?;
        self.gpus().map(|gpu| self.card(gpu)).collect()
    }

    pub fn start_recording(&self, folder: PathBuf, stacks: Box<dyn StackSource>) {
        self.recorder.start(folder, rank(), stacks);
    }

    /// Call with each record. The thread starts no sooner, since a fork before that would lack it.
    #[inline]
    pub(crate) fn keep_flushing(&'static self) {
        let flush = move || {
            while self.recorder.is_on() {
                std::thread::sleep(FLUSH);
                if self.recorder.has_unwritten() {
                    self.mark_recording(Writer::flush);
                }
            }
        };
        // With no thread to be had, each step still flushes.
        self.flusher
            .call_once(|| drop(std::thread::Builder::new().name("vramp".into()).spawn(flush)));
    }

    pub fn end_step(&self, source: StepSource) {
        self.mark_recording(|writer| writer.step(source));
    }

    /// Call before the interpreter shuts down, since taking a stack is not safe after that.
    pub fn finish_recording(&self) {
        if self.recorder.is_on() {
            self.mark_recording(Writer::end);
            self.recorder.close();
        }
    }

    pub(crate) fn mark_recording(&self, record: impl FnOnce(&mut Writer<File>) -> io::Result<()>) {
        if self.recorder.is_on() {
            let usage = self.gpus().filter_map(|gpu| {
                let state = gpu.lock_briefly()?;
                let stats = state.memory.card().stats();
                let [held, allocated] =
                    [Measure::HeldBytes, Measure::AllocatedBytes].map(|m| stats[m].all.current);
                Some((gpu.index, held, allocated, stats.lifetime_peak(Measure::HeldBytes)))
            });
            self.recorder.mark(&usage.collect::<Vec<_>>(), record);
        }
    }

    /// The bytes that have been paged in, and those that have been recomputed.
    pub fn spill_totals(&self) -> (u64, u64) {
        let totals = self.gpus().filter_map(|gpu| Some(gpu.lock().ok()?.memory.pager()?.totals()));
        totals.fold((0, 0), |sums, each| (sums.0 + each.to_card, sums.1 + each.recomputed))
    }

    /// How a line about a GPU begins.
    pub(crate) fn label(&self, gpu: &VrampGpu) -> String {
        format!(
            "{}GPU {}",
            rank().map(|rank| format!("rank {rank}, ")).unwrap_or_default(),
            gpu.index
        )
    }

    /// A line for each GPU that the process used, or `None` if it has no business printing any.
    pub fn exit_lines(&self) -> Option<Vec<String>> {
        if fork::is_child() || self.gpus().next().is_none() && self.stepped_aside.get().is_some() {
            return None;
        }
        let mut lines = Vec::new();
        for (gpu, mut state) in self.gpus().filter_map(|gpu| Some((gpu, gpu.lock_briefly()?))) {
            let [live, held] = [Measure::RequestedBytes, Measure::HeldBytes]
                .map(|measure| Size(state.memory.card().stats().lifetime_peak(measure)));
            let peaks = (held.0 > 0).then(|| format!("peak live {live}, peak held {held}"));
            let own = peaks.into_iter().chain(state.memory.pager().and_then(summary::at_exit));
            lines.extend(own.map(|line| format!("{}: {line}", self.label(gpu))));
        }
        Some(lines)
    }
}
