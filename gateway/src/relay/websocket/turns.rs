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

    /// Takes a message that begins a reply.
    pub fn start(&mut self, lane: String, demand: Demand, exchange: Exchange, log: Option<MessageLog>) {
        self.is_uncertain |= self.open.iter().any(|turn| turn.lane == lane);
        self.unclaimed.note_prices(exchange.charge.as_ref());
        self.last_demand = demand;
        self.open.push(Turn { lane, exchange, log });
    }

    /// Takes any other message. Its record is complete at once.
    pub fn interject(&mut self, mut exchange: Exchange) {
        self.is_uncertain = true;
        self.unclaimed.note_prices(exchange.charge.as_ref());
        self.unclaimed.expect(exchange.charge.take());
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
        let Some(index) = self.turn_of(event) else { return self.unclaimed.hear(reading, is_last) };

        let Turn { exchange, log, .. } = &mut self.open[index];
        log.iter().for_each(|log| log.add(Side::Origin, None, text.as_bytes()));
        exchange.bytes_down += text.len() as u64;
        exchange.reading.extend(reading);
        if let Some((charge, dearest)) = exchange.charge.as_mut().zip(self.unclaimed.dearest.as_ref())
            && self.is_uncertain
        {
            charge.billing = dearest.clone();
        }
        if is_last {
            let turn = self.open.remove(index);
            self.finish(turn.exchange, event);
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
        let is_clients_error = event.is_error() && matches!(event.status, Some(400..500));
        if is_clients_error && self.open[oldest].exchange.reading.has_unreported_output() {
            return self.open.iter().rposition(is_in_lane);
        }
        Some(oldest)
    }

    /// Closes a turn's record with its last event.
    fn finish(&mut self, mut exchange: Exchange, event: &Event) {
        let status = if event.is_error() { event.status.unwrap_or(400) } else { 200 };
        exchange.status = StatusCode::from_u16(status).ok();
        exchange.outcome = Some(Outcome::Complete);
        if event.is_error() && exchange.reading.has_unreported_output() && exchange.reading.usage.is_none() {
            // Its output must be paid for, and more of it or its usage may still come.
            self.unclaimed.expect(exchange.charge.take());
            self.unclaimed.hear(exchange.reading.clone(), true);
        }
    }
}
