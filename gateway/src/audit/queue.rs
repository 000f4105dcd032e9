//! The queue between the threads that record events and the thread that writes them.
//!
//! Network threads take its lock, so nothing does I/O while holding it.

use std::{
    mem,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::oneshot;

use super::{SessionTag, batch::Batch, record::Event};

/// How many bytes of events may wait for the disk. Past it, events are counted as lost.
const MAX_BACKLOG: usize = 8 << 20;
/// How long an event that no request waits for may stay in memory, so that it shares a write with the next.
const LINGER: Duration = Duration::from_millis(5);

/// How often [`Queue::check_for_stall`] is called. Stalls are measured in these checks and not by the clock, so that a
/// process that was suspended does not blame the disk.
pub(super) const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(500);
const MAX_CHECKS_PER_WRITE: u32 = 6;
/// A sync takes longer than a write on a busy disk that is healthy.
const MAX_CHECKS_PER_SYNC: u32 = 8;

/// An event's place in the queue. [`super::Audit::commit`] waits until the log has reached it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

/// Why the log takes no records now.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Unavailable {
    #[error("{0}")]
    Failed(String),
    #[error("the disk has stalled: a write has not returned for 3 seconds")]
    WriteStalled,
    #[error("the disk has stalled: a sync has not returned for 4 seconds")]
    SyncStalled,
    #[error("the disk is too slow: too many records are waiting for it")]
    BacklogFull,
    #[error("the gateway is stopping")]
    Closed,
}

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    wake_writer: Condvar,
    /// Whether the last write that a request waited for served several.
    is_busy: AtomicBool,
}

/// What the writer gets with a batch.
pub(super) struct Taken {
    /// The ticket of the last event so far.
    pub last: Ticket,
    /// How many events were turned away since the previous batch.
    pub lost: u64,
    /// No event in the batch is later than this, and no event still to come is earlier.
    pub time: SystemTime,
}

#[derive(Default)]
struct State {
    batch: Batch,
    accepted: Ticket,
    written: Ticket,
    /// Events up to this one may have gone to a file that is no longer in the log.
    discarded: Option<Ticket>,
    lost: u64,
    waiters: Vec<Waiter>,
    writer: WriterState,
    /// The writer's last error, until it has recovered.
    failure: Option<String>,
    /// How many stall checks the writer's present turn has lasted.
    write_checks: u32,
    /// The same for the background sync, while there is one.
    sync_checks: Option<u32>,
    is_closing: bool,
    is_closed: bool,
}

struct Waiter {
    ticket: Ticket,
    reply: oneshot::Sender<Result<(), Unavailable>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum WriterState {
    #[default]
    Busy,
    /// It wakes by itself within [`LINGER`], so only a waiting request needs to wake it.
    Lingering,
    /// Any event must wake it.
    Idle,
    /// It waits to try again after an error.
    Paused,
}

/// The side that records events.
impl Queue {
    /// Queues an event that nobody waits for. It is kept through a failure, as far as the backlog has room.
    pub fn push(&self, session: Option<&SessionTag>, event: Event<'_>) {
        let mut state = self.state.lock();
        if state.is_closing || state.batch.size() > MAX_BACKLOG {
            state.lost += 1;
            return;
        }
        self.accept(state, session, event);
    }

    /// Queues an event that a request will wait for, unless the log is unavailable.
    pub fn push_awaited(&self, session: Option<&SessionTag>, event: Event<'_>) -> Result<Ticket, Unavailable> {
        let mut state = self.state.lock();
        if let Err(reason) = state.check() {
            state.lost += 1;
            return Err(reason);
        }
        state.batch.is_awaited = true;
        Ok(self.accept(state, session, event))
    }

    pub fn check(&self) -> Result<(), Unavailable> {
        self.state.lock().check()
    }

    pub fn is_busy(&self) -> bool {
        self.is_busy.load(Relaxed)
    }

    pub async fn until_written(&self, ticket: Ticket) -> Result<(), Unavailable> {
        let (answer, is_first) = {
            let mut state = self.state.lock();
            if state.discarded.is_some_and(|discarded| ticket <= discarded) {
                return Err(Unavailable::Failed("its file was removed or replaced".into()));
            }
            if ticket <= state.written {
                return Ok(());
            }
            state.check()?;
            (state.add_waiter(ticket), state.waiters.len() == 1)
        };
        if is_first {
            // Other requests that are ready join meanwhile, and all share one wake-up and one write. If this one is
            // cancelled here, the writer still comes within `LINGER`.
            tokio::task::yield_now().await;
            self.nudge();
        }
        answer.await.unwrap_or(Err(Unavailable::Closed))
    }

    /// Waits until every event so far is written.
    pub async fn until_flushed(&self) -> Result<(), Unavailable> {
        let last = self.state.lock().accepted;
        self.until_written(last).await
    }

    /// Takes no more events, and waits until the writer has ended the chain, failed or stalled.
    pub async fn close(&self) -> Result<(), Unavailable> {
        let answer = {
            let mut state = self.state.lock();
            if state.is_closed {
                return Ok(());
            }
            state.is_closing = true;
            let answer = state.add_waiter(Ticket(u64::MAX));
            self.wake(state);
            answer
        };
        answer.await.unwrap_or(Err(Unavailable::Closed))
    }

    /// Wakes the writer, for work that is not in the queue.
    pub fn nudge(&self) {
        self.wake(self.state.lock());
    }

    fn accept(&self, mut state: MutexGuard<'_, State>, session: Option<&SessionTag>, event: Event<'_>) -> Ticket {
        state.batch.push(session, event);
        state.accepted.0 += 1;
        let ticket = state.accepted;
        if state.writer == WriterState::Idle {
            self.wake(state);
        }
        ticket
    }

    fn wake(&self, mut state: MutexGuard<'_, State>) {
        let was_asleep = mem::replace(&mut state.writer, WriterState::Busy) != WriterState::Busy;
        drop(state);
        if was_asleep {
            self.wake_writer.notify_one();
        }
    }
}

/// The side that writes them.
impl Queue {
    /// Sleeps until there is work, or for at most `timeout`. A writer that `was_active` expects more events soon.
    pub fn wait_for_work(&self, was_active: bool, timeout: Duration) {
        let state = self.state.lock();
        if !state.waiters.is_empty() {
            self.sleep(state, WriterState::Busy, Duration::ZERO);
        } else if was_active || !state.batch.is_empty() {
            self.sleep(state, WriterState::Lingering, LINGER);
        } else {
            self.sleep(state, WriterState::Idle, timeout);
        }
    }

    /// Sleeps after an error. Only closing the log ends it early.
    pub fn pause(&self, duration: Duration) {
        self.sleep(self.state.lock(), WriterState::Paused, duration);
    }

    pub fn is_closing(&self) -> bool {
        self.state.lock().is_closing
    }

    /// Exchanges the queued events for the writer's empty batch.
    pub fn take(&self, empty: &mut Batch) -> Taken {
        let mut state = self.state.lock();
        mem::swap(&mut state.batch, empty);
        Taken { last: state.accepted, lost: mem::take(&mut state.lost), time: SystemTime::now() }
    }

    /// Reports that the log works and has every event up to `last`. Only the requests that are due are woken.
    pub fn report_written(&self, last: Ticket) {
        let mut state = self.state.lock();
        state.written = last;
        state.failure = None;
        let due: Vec<Waiter> = state.waiters.extract_if(.., |waiter| waiter.ticket <= last).collect();
        drop(state);
        if !due.is_empty() {
            self.is_busy.store(due.len() > 1, Relaxed);
        }
        answer(due, &Ok(()));
    }

    /// Reports an error, and refuses the requests that wait.
    pub fn report_failure(&self, failure: String) {
        let mut state = self.state.lock();
        state.failure = Some(failure.clone());
        let waiters = mem::take(&mut state.waiters);
        drop(state);
        answer(waiters, &Err(Unavailable::Failed(failure)));
    }

    /// Reports that the events up to `last` must not count as written.
    pub fn report_discarded(&self, last: Ticket) {
        self.state.lock().discarded = Some(last);
    }

    pub fn report_closed(&self, result: Result<(), String>) {
        let mut state = self.state.lock();
        state.is_closed = true;
        let waiters = mem::take(&mut state.waiters);
        drop(state);
        answer(waiters, &result.map_err(Unavailable::Failed));
    }

    /// Runs a background sync while the stall check watches it.
    pub fn watch_sync<T>(&self, sync: impl FnOnce() -> T) -> T {
        self.state.lock().sync_checks = Some(0);
        let result = sync();
        self.state.lock().sync_checks = None;
        result
    }

    /// Makes the writer take a turn, though it has no events to write.
    pub fn interrupt_writer(&self) {
        self.wake(self.state.lock());
    }

    /// Returns the stall if there is one, after refusing the requests that wait. [`Unavailable::Closed`] ends the checks.
    pub fn check_for_stall(&self) -> Result<(), Unavailable> {
        let mut state = self.state.lock();
        if state.is_closed {
            return Err(Unavailable::Closed);
        }
        if state.writer == WriterState::Busy {
            state.write_checks = state.write_checks.saturating_add(1);
        }
        state.sync_checks = state.sync_checks.map(|checks| checks.saturating_add(1));
        let result = state.check_progress();
        if result.is_err() {
            let waiters = mem::take(&mut state.waiters);
            drop(state);
            answer(waiters, &result);
        }
        result
    }

    fn sleep(&self, mut state: MutexGuard<'_, State>, mode: WriterState, timeout: Duration) {
        state.write_checks = 0;
        if mode != WriterState::Busy && !state.is_closing {
            state.writer = mode;
            self.wake_writer.wait_for(&mut state, timeout);
            state.writer = WriterState::Busy;
        }
    }
}

impl State {
    fn check(&self) -> Result<(), Unavailable> {
        self.check_progress()?;
        match &self.failure {
            Some(failure) => Err(Unavailable::Failed(failure.clone())),
            None if self.is_closing => Err(Unavailable::Closed),
            None if self.batch.size() > MAX_BACKLOG => Err(Unavailable::BacklogFull),
            None => Ok(()),
        }
    }

    fn check_progress(&self) -> Result<(), Unavailable> {
        if self.sync_checks.is_some_and(|checks| checks > MAX_CHECKS_PER_SYNC) {
            Err(Unavailable::SyncStalled)
        } else if self.write_checks > MAX_CHECKS_PER_WRITE {
            Err(Unavailable::WriteStalled)
        } else {
            Ok(())
        }
    }

    fn add_waiter(&mut self, ticket: Ticket) -> oneshot::Receiver<Result<(), Unavailable>> {
        let (reply, answer) = oneshot::channel();
        self.waiters.push(Waiter { ticket, reply });
        answer
    }
}

fn answer(waiters: Vec<Waiter>, result: &Result<(), Unavailable>) {
    for waiter in waiters {
        // The request may have gone away.
        let _ = waiter.reply.send(result.clone());
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::audit::record::Dns;

    const QUERY: Event<'_> = Event::Dns(&Dns { name: "site.test", r#type: "A", count: 1 });

    #[test]
    fn the_backlog_is_bounded_and_what_it_turns_away_is_counted() {
        let queue = Queue::default();
        let long_name = SessionTag::new(&"n".repeat(1 << 20), None, Default::default());
        for _ in 0..20 {
            queue.push(Some(&long_name), QUERY);
        }
        assert!(matches!(queue.push_awaited(None, QUERY), Err(Unavailable::BacklogFull)));

        let mut batch = Batch::default();
        let taken = queue.take(&mut batch);
        assert_eq!((batch.iter().count(), taken.lost), (8, 13));
        assert!(queue.check().is_ok());
    }

    #[test]
    fn a_request_waits_for_its_own_record() {
        let queue = Queue::default();
        let first = queue.push_awaited(None, QUERY).unwrap();
        let second = queue.push_awaited(None, QUERY).unwrap();
        let mut waiting = Box::pin(queue.until_written(second));
        assert!(waiting.as_mut().now_or_never().is_none());
        queue.report_written(first);
        assert!(waiting.as_mut().now_or_never().is_none());
        queue.report_written(second);
        assert!(matches!(waiting.now_or_never(), Some(Ok(()))));
    }

    #[test]
    fn a_discarded_record_does_not_count_as_written_after_recovery() {
        let queue = Queue::default();
        let discarded = queue.push_awaited(None, QUERY).unwrap();
        queue.report_discarded(discarded);
        queue.report_written(queue.push_awaited(None, QUERY).unwrap());
        assert!(matches!(queue.until_written(discarded).now_or_never(), Some(Err(_))));
    }
}
