//! Deciding what leaves the card, and when. It is arithmetic on the program's history, with no
//! device in sight, and a wrong decision costs only time.

mod bookings;
mod drops;
mod forecast;
mod gaps;
mod history;
mod planner;
mod predictor;
mod schedule;

pub use forecast::{Forecast, Present, State, Target};
pub use history::{Effect, Id, Index};
pub use planner::Planner;
pub use predictor::{Operand, Predictor};
pub use schedule::{Action, Speeds, Verb};
