//! Counts the buffers of one direction of a socket against the memory limits: the one that a message is read into, and
//! the one that it is written from.

use std::sync::Arc;

use keyweir_config::refusal::Refusal;
use parking_lot::Mutex;
use tokio_tungstenite::tungstenite::Message;

use crate::memory::MemoryReservation;

/// The header and mask of a ping or pong.
const CONTROL_OVERHEAD: usize = 6;

/// Each keeps the size of the largest message for as long as the socket is open, and so does its reservation.
#[derive(Clone)]
pub(super) struct Buffer(Arc<Mutex<State>>);

struct State {
    for_reading: MemoryReservation,
    for_writing: MemoryReservation,
    largest: usize,
    filled: usize,
}

impl Buffer {
    pub fn new(for_reading: MemoryReservation, for_writing: MemoryReservation) -> Self {
        Self(Arc::new(Mutex::new(State { for_reading, for_writing, largest: 0, filled: 0 })))
    }

    /// Notes that `length` bytes have been read.
    pub fn fill(&self, length: usize) -> Result<(), Refusal> {
        let state = &mut *self.0.lock();
        state.filled += length;
        state.largest = state.largest.max(state.filled);
        state.for_reading.resize(state.largest)?;
        state.for_writing.resize(state.largest)
    }

    /// Notes that a message has been taken out. A ping may come between the frames of one that is still collected.
    pub fn take(&self, message: Option<&Message>) {
        let state = &mut *self.0.lock();
        state.filled = match message {
            Some(Message::Ping(bytes) | Message::Pong(bytes)) => {
                state.filled.saturating_sub(bytes.len() + CONTROL_OVERHEAD)
            }
            _ => 0,
        };
    }
}
