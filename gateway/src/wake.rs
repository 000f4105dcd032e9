//! Keeps a future that seldom has news from being polled with every turn of a busy task.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
    },
    task::{Context, Poll, Wake, Waker},
};

/// Wakes a task, and remembers that it has.
struct Signal {
    task: Waker,
    has_fired: AtomicBool,
}

/// Polls `future` only when it has asked for that itself.
///
/// A connection waits for its session's end beside its requests. Each poll of that would take a lock which all the
/// session's connections share.
pub fn only_when_woken<F: Future>(future: F) -> impl Future<Output = F::Output> + Unpin {
    let mut future = Box::pin(future);
    let mut signal: Option<Arc<Signal>> = None;
    poll_fn(move |cx| {
        if signal.as_ref().is_some_and(|signal| !signal.has_fired.load(Acquire) && signal.task.will_wake(cx.waker())) {
            return Poll::Pending;
        }
        let signal = signal.insert(Arc::new(Signal { task: cx.waker().clone(), has_fired: AtomicBool::new(false) }));
        future.as_mut().poll(&mut Context::from_waker(&signal.clone().into()))
    })
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.has_fired.store(true, Release);
        self.task.wake_by_ref();
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_util::FutureExt;
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn it_is_polled_at_first_and_then_only_for_news() {
        let (sender, mut receiver) = oneshot::channel();
        let polls = Cell::new(0);
        let mut waiting = only_when_woken(poll_fn(|cx| {
            polls.set(polls.get() + 1);
            receiver.poll_unpin(cx)
        }));
        for _ in 0..5 {
            assert!(poll_fn(|cx| Poll::Ready(waiting.poll_unpin(cx))).await.is_pending());
        }
        tokio::spawn(async { sender.send(7) });
        assert_eq!((waiting.await, polls.get()), (Ok(7), 2));
    }
}
