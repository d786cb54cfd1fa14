//! Choosing GPUs, and waiting for room in a first-come queue that all users share.

use std::time::{Duration, Instant};

use vramp_base::message;
use vramp_base::{Portion, Size};
use vramp_cuda::{Driver, Usage};
use vramp_pool::Gpu;

use crate::error::ReservationError;
use crate::pages::{Taken, take_all};
use crate::registry::{self, Entry, Kind, Need, Notice};
use crate::turn::Room;

const POLL: Duration = Duration::from_millis(100);
/// Earlier waiters' requests don't change, but they may be suspended or resumed.
const REREAD: Duration = Duration::from_secs(2);

/// Sleeps between tries, or gives the signal that ends the wait.
pub type Sleep<'a> = &'a dyn Fn(Duration) -> Result<(), i32>;

pub(crate) struct Request<'a> {
    pub program: &'a str,
    pub portion: Portion,
    pub count: usize,
    pub headroom: u64,
    /// `None` waits for ever.
    pub wait: Option<Duration>,
    /// The one GPU that will do, where the job can no longer be told to use another.
    pub only: Option<Gpu>,
}

/// Holds nothing until it has everything.
pub(crate) fn take(
    driver: Driver,
    request: &Request,
    sleep: Sleep,
) -> Result<Vec<Taken>, ReservationError> {
    let visible =
        (0..driver.gpu_count()?).filter(|&gpu| request.only.is_none_or(|only| only == gpu));
    let gpus: Vec<Gpu> = visible.collect();
    let among = gpus.iter().map(|&gpu| driver.uuid(gpu)).collect::<Result<Vec<_>, _>>()?;
    let need = Need { portion: request.portion, count: request.count, among };
    let rooms = rooms_of(&need.among)?;
    if !need.could_ever_fit(&rooms, request.headroom) {
        let sizes: Vec<_> = rooms.iter().map(|room| Size(room.capacity).to_string()).collect();
        let (count, portion, sizes) = (need.count, need.portion, sizes.join(", "));
        return Err(ReservationError::Refused(format!(
            "{portion} on {count} of these GPUs can never fit: they have {sizes}"
        )));
    }

    let notice = Notice::Waiting { program: request.program.to_owned(), need: need.clone() };
    let place = registry::register(Kind::Waiter, move || notice.clone())?;
    let (began, mut ahead, mut said) = (Instant::now(), Ahead::default(), None);
    loop {
        // The queue is read first: whoever leaves it after that has taken its memory already.
        let earlier = ahead.needs(&place.name);
        // An earlier request may wait on a GPU that this one can't see, and then is not in its way.
        let mut all = need.among.clone();
        all.extend(earlier.iter().flat_map(|need| need.among.iter().take(64)));
        let rooms: Vec<Room> = dedup(all).into_iter().filter_map(room_of).collect();
        if let Some(chosen) = need.choose(&earlier, &rooms, request.headroom) {
            let gpu_of = |at: usize| {
                need.among.iter().position(|&uuid| uuid == rooms[at].uuid).map(|place| gpus[place])
            };
            let wanted =
                chosen.iter().filter_map(|&(at, bytes)| Some((gpu_of(at)?, rooms[at].uuid, bytes)));
            if let Some(taken) = take_all(driver, wanted)? {
                return Ok(taken);
            }
        }
        let obstacle = || describe(&need, &gpus, &rooms, earlier.len());
        if request.wait.is_some_and(|wait| began.elapsed() >= wait) {
            return Err(ReservationError::NoRoom(obstacle()));
        }
        if said.replace(earlier.len()) != Some(earlier.len()) {
            message::print(&format!("waiting for {}", obstacle()));
        }
        sleep(POLL).map_err(ReservationError::Interrupted)?;
    }
}

fn dedup(mut uuids: Vec<u128>) -> Vec<u128> {
    let mut seen = std::collections::HashSet::new();
    uuids.retain(|&uuid| seen.len() < 128 && seen.insert(uuid));
    uuids
}

fn room_of(uuid: u128) -> Option<Room> {
    Usage::of(uuid).map(|usage| Room {
        uuid,
        capacity: usage.total - usage.driver,
        free: usage.free,
    })
}

fn rooms_of(uuids: &[u128]) -> Result<Vec<Room>, ReservationError> {
    let rooms = uuids.iter().map(|&uuid| room_of(uuid)).collect::<Option<_>>();
    rooms.ok_or_else(|| {
        ReservationError::Refused(
            "a reservation needs NVML, which does not answer (check nvidia-smi)".into(),
        )
    })
}

#[derive(Default)]
struct Ahead {
    names: Vec<String>,
    entries: Vec<Entry>,
    read_at: Option<Instant>,
}

impl Ahead {
    fn needs(&mut self, own_name: &str) -> Vec<&Need> {
        let mut names = registry::names(Kind::Waiter);
        names.retain(|name| name.as_str() < own_name);
        let is_stale = self.read_at.is_none_or(|read_at| read_at.elapsed() > REREAD);
        if is_stale || names.iter().any(|name| !self.names.contains(name)) {
            (self.entries, self.read_at) = (registry::read(&names), Some(Instant::now()));
        }
        self.entries.retain(|entry| names.contains(&entry.name));
        self.names = names;
        let needs = self.entries.iter().filter_map(|entry| match &entry.notice {
            Notice::Waiting { need, .. } => Some(need),
            Notice::Holding { .. } => None,
        });
        needs.collect()
    }
}

fn describe(need: &Need, gpus: &[Gpu], rooms: &[Room], earlier: usize) -> String {
    let (portion, count, position) = (need.portion, need.count, earlier + 1);
    let mut text = format!(
        "{portion} on {count} GPU{}, number {position} in the queue.",
        if count == 1 { "" } else { "s" }
    );
    if let Some((gpu, room)) = gpus.iter().zip(rooms).rev().max_by_key(|(_, room)| room.free) {
        text += &format!(" The most room is {}, on visible GPU {gpu}", Size(room.free));
        let holders = crate::status::holders_of(room.uuid);
        if let Some(holder) = holders.iter().max_by_key(|holder| holder.bytes) {
            text += &format!(
                ", where {}'s {} holds {}",
                holder.user,
                holder.program,
                Size(holder.bytes)
            );
        }
        text += ". See `vramp status`.";
    }
    text
}
