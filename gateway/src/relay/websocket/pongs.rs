//! Bounds the pongs that wait for one side of a socket.
//!
//! The library answers each ping by itself, and keeps the answers without limit while that side reads nothing.

use futures_util::{Sink, SinkExt};
use tokio::sync::Mutex;
use tokio_tungstenite::tungstenite::Message;

/// These take about 8 KiB. A side that is only busy writing is not held up for its few.
const MAX_UNSENT: usize = 64;

/// The pongs that may not have been sent yet.
#[derive(Default)]
pub(super) struct Pongs(usize);

impl Pongs {
    /// Call it with each message of that side's. Once many pongs are owed, it waits until they have been sent.
    pub async fn keep_up_with(&mut self, message: &Message, to_sender: &Mutex<impl Sink<Message> + Unpin>) {
        self.0 += usize::from(message.is_ping());
        if self.0 == MAX_UNSENT {
            // If the connection has failed, its next read says so.
            let _ = to_sender.lock().await.flush().await;
            self.0 = 0;
        }
    }
}
