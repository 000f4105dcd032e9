//! Pairs the replies on a WebSocket with the messages that asked for them, so that each is metered as a request.

use http::StatusCode;
use keyweir_config::dialect::SocketRules;

use super::unclaimed::Unclaimed;
use crate::{
    audit::record::Outcome,
    capture::{MessageLog, Side},
    inspect::{
        filter::Event,
        usage::{Demand, Reading},
    },
    relay::path::Exchange,
};

pub(super) struct Turns {
    pub unclaimed: Unclaimed,
    /// What the last message that began a reply asked for.
    pub last_demand: Demand,
    /// The messages whose replies have not ended, oldest first.
    open: Vec<Turn>,
    /// Messages have overlapped in one lane, so a reply may not be that of the oldest. Each is then charged at the
    /// dearest prices.
    is_uncertain: bool,
}

/// A message, and its reply so far.
struct Turn {
    lane: String,
    exchange: Exchange,
    /// `None` if it is not captured.
    log: Option<MessageLog>,
    /// How many interjections have been sent since it began. Each may be answered with an error of its own.
    interjections: usize,
    /// The status of an error that may have been about an interjection, unless output has come since.
    doubtful_error: Option<StatusCode>,
}

impl Turns {
    /// `socket` is the exchange of the request that opened it.
    pub fn new(socket: Exchange) -> Self {
        Self {
            unclaimed: Unclaimed::new(socket),
            last_demand: Demand::default(),
            open: Vec::new(),
            is_uncertain: false,
        }
    }

    /// Gives back the reservations that a new turn in `lane` must not wait for.
    ///
    /// A client that goes on after a doubtful error has taken it for the end of its reply. That reply may have run, so
    /// it is charged.
    pub fn make_room(&mut self, lane: &str) {
        self.unclaimed.expect_none();
        for mut turn in self.open.extract_if(.., |turn| turn.lane == lane && turn.doubtful_error.is_some()) {
            let status = turn.doubtful_error;
            turn.exchange.ran_before_error = true;
            turn.finish(status);
        }
    }

    /// Takes a message that begins a reply.
    pub fn start(&mut self, lane: String, demand: Demand, exchange: Exchange, log: Option<MessageLog>) {
        for earlier in self.open.iter_mut().filter(|turn| turn.lane == lane) {
            self.is_uncertain = true;
            // If it outlived its last error, it would take this turn's reply, and the lane would stay one behind.
            earlier.interjections = 0;
        }
        self.unclaimed.note_prices(exchange.charge.as_ref());
        self.last_demand = demand;
        self.open.push(Turn { lane, exchange, log, interjections: 0, doubtful_error: None });
    }

    /// Takes any other message. Its record is complete at once.
    pub fn interject(&mut self, mut exchange: Exchange) {
        self.is_uncertain = true;
        self.unclaimed.note_prices(exchange.charge.as_ref());
        self.unclaimed.expect(exchange.charge.take());
        self.open.iter_mut().for_each(|turn| turn.interjections += 1);
        exchange.outcome = Some(Outcome::Complete);
    }

    /// Takes one message of the provider's, and what the meter found in it.
    pub fn hear(&mut self, event: &Event, text: &str, mut reading: Reading, rules: &SocketRules) {
        reading.has_error = event.is_error();
        if rules.declines.contains(&event.kind) {
            self.unclaimed.expect_one_less();
        }
        // These may repeat the client's input, which is not the model's output.
        if event.is_error() || rules.declines.contains(&event.kind) {
            reading.unreported_output = 0;
        }
        let is_last = rules.ends.contains(&event.kind);
        let Some(index) = self.turn_of(event) else {
            return self.unclaimed.hear(reading, is_last && !event.is_clients_error());
        };

        let turn = &mut self.open[index];
        turn.add(text, reading);
        if let Some((charge, dearest)) = turn.exchange.charge.as_mut().zip(self.unclaimed.dearest.as_ref())
            && self.is_uncertain
        {
            charge.billing = dearest.clone();
        }
        if event.is_clients_error() && turn.interjections > 0 {
            // The reply may go on, so it keeps its reservation.
            turn.interjections -= 1;
            turn.doubtful_error = event.final_status();
        } else if is_last {
            self.open.remove(index).finish(event.final_status());
        }
    }

    pub fn end(&mut self, outcome: Outcome) {
        self.unclaimed.socket.outcome = Some(outcome);
        let unanswered = if outcome == Outcome::Complete { Outcome::ClientClosed } else { outcome };
        for Turn { exchange, .. } in &mut self.open {
            exchange.outcome = Some(unanswered);
        }
        self.open.clear();
    }

    /// The oldest turn of the event's lane. But once that has output, an error of the client's is about the newest.
    fn turn_of(&self, event: &Event) -> Option<usize> {
        let is_in_lane = |turn: &Turn| turn.lane == event.lane;
        let oldest = self.open.iter().position(is_in_lane)?;
        if event.is_clients_error() && self.open[oldest].exchange.reading.has_unreported_output() {
            return self.open.iter().rposition(is_in_lane);
        }
        Some(oldest)
    }
}

impl Turn {
    /// Adds one message of its reply.
    fn add(&mut self, text: &str, reading: Reading) {
        if let Some(log) = &self.log {
            log.add(Side::Origin, None, text.as_bytes());
        }
        if reading.has_unreported_output() {
            self.doubtful_error = None;
        }
        // A reply's first event names its model.
        self.exchange.ran_before_error |= reading.model.is_some() || reading.has_unreported_output();
        self.exchange.bytes_down += text.len() as u64;
        self.exchange.reading.extend(reading);
    }

    /// Closes its record, and charges it.
    fn finish(mut self, status: Option<StatusCode>) {
        self.exchange.status = status;
        self.exchange.outcome = Some(Outcome::Complete);
    }
}
