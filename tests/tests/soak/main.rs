//! Endurance. The long tests are ignored by `make test`; `make soak` runs them.

mod autobahn;
mod crashes;
mod faults;
mod fleet;
mod floods;
mod gateway;
mod login_stalls;
mod mixed;
mod shares;
mod stalls;
mod takeovers;
mod workload;
