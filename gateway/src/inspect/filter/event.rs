//! The few top-level fields by which a WebSocket's messages are followed, in either direction.

use http::StatusCode;
use keyweir_config::{dialect::SocketRules, refusal::Refusal};

use super::scan::{Scanner, text_of};

/// The most that `[limits] json_depth` may be.
const DEPTH: u16 = 512;
/// It is held for as long as its reply takes.
const MAX_LANE_LENGTH: usize = 1024;

#[derive(Default)]
pub struct Event {
    pub kind: String,
    /// Empty for the default lane.
    pub lane: String,
    status: Option<u16>,
}

impl Event {
    /// Of a broken message, it gives what comes before the fault.
    pub fn read(text: &str, rules: &SocketRules) -> Self {
        let mut event = Self::default();
        let _ = event.fill(text, rules);
        event
    }

    pub fn is_error(&self) -> bool {
        self.kind == "error"
    }

    /// The status with which it ends a reply.
    pub fn final_status(&self) -> Option<StatusCode> {
        StatusCode::from_u16(if self.is_error() { self.status.unwrap_or(400) } else { 200 }).ok()
    }

    /// Such an error may be about any message that the client has sent, and need not end the reply under way.
    pub fn is_clients_error(&self) -> bool {
        self.is_error() && matches!(self.status, Some(400..500))
    }

    fn fill(&mut self, text: &str, rules: &SocketRules) -> Result<(), Refusal> {
        let mut scanner = Scanner::new(text, 0, DEPTH);
        let mut more = scanner.peek() == Some(b'{') && scanner.open(b'}')?;
        while more {
            let key = text_of(&text[scanner.key()?])?;
            scanner.peek();
            let start = scanner.at;
            scanner.skip()?;
            let value = || text_of(&text[start..scanner.at]);
            if key == "type" {
                self.kind = value()?.into();
            } else if key == "status" {
                self.status = text[start..scanner.at].parse().ok();
            } else if rules.lane.as_deref() == Some(&key) {
                let lane = value().unwrap_or_default();
                self.lane = lane[..lane.floor_char_boundary(MAX_LANE_LENGTH)].into();
            }
            more = scanner.more(b'}')?;
        }
        Ok(())
    }
}
