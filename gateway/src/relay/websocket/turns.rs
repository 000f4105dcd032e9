//! Pairs the replies on a WebSocket with the messages that asked for them, so that each is metered as a request.

use http::StatusCode;
use keyweir_config::dialect::SocketRules;

use crate::{
    audit::record::{Outcome, Usage},
    capture::{MessageLog, Side},
    inspect::{
        filter::Event,
        usage::{Demand, Reading},
    },
    relay::path::Exchange,
    session::budget::{Billing, BudgetCharge},
};

/// The most reservations that are kept for interjections. Past it, the oldest is given back.
const MAX_INTERJECTIONS: usize = 64;

pub(super) struct Turns {
    /// The socket's own exchange. It records usage that no message was waiting for.
    pub socket: Exchange,
    /// What the last message that began a reply asked for.
    pub last_demand: Demand,
    /// The messages whose replies have not ended, oldest first.
    open: Vec<Turn>,
    /// The dearest prices that the socket has used.
    dearest: Option<Billing>,
    /// The reservations of messages that may cause a reply which no message begins.
    interjections: Vec<BudgetCharge>,
    /// The output of such a reply, as far as it has come.
    unclaimed: Reading,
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
}

impl Turns {
    pub fn new(socket: Exchange) -> Self {
        Self {
            socket,
            last_demand: Demand::default(),
            open: Vec::new(),
            dearest: None,
            interjections: Vec::new(),
            unclaimed: Reading::default(),
            is_uncertain: false,
        }
    }

    /// Takes a message that begins a reply.
    pub fn start(&mut self, lane: String, demand: Demand, exchange: Exchange, log: Option<MessageLog>) {
        self.is_uncertain |= self.open.iter().any(|turn| turn.lane == lane);
        self.note_prices(exchange.charge.as_ref());
        self.last_demand = demand;
        self.open.push(Turn { lane, exchange, log, interjections: 0 });
    }

    /// Takes any other message. Its record is complete at once.
    pub fn interject(&mut self, mut exchange: Exchange) {
        self.is_uncertain = true;
        self.note_prices(exchange.charge.as_ref());
        self.interjections.extend(exchange.charge.take());
        self.interjections.drain(..self.interjections.len().saturating_sub(MAX_INTERJECTIONS));
        self.open.iter_mut().for_each(|turn| turn.interjections += 1);
        exchange.outcome = Some(Outcome::Complete);
    }

    /// Gives back the reservations of interjections. Not each causes a reply, and a new turn must not wait for them.
    ///
    /// They stay while such a reply is under way.
    pub fn release_interjections(&mut self) {
        if self.unclaimed.unreported_output == 0 {
            self.interjections.clear();
        }
    }

    /// Takes one message of the provider's, and what the meter found in it.
    pub fn hear(&mut self, event: &Event, text: &str, mut reading: Reading, rules: &SocketRules) {
        if rules.declines.contains(&event.kind) {
            self.interjections.pop();
            // It may repeat the client's input, which is not the model's output.
            reading = Reading::default();
        }
        let mut is_last = rules.ends.contains(&event.kind);
        let is_in_lane = |turn: &Turn| turn.lane == event.lane;
        let Some(mut index) = self.open.iter().position(is_in_lane) else {
            return self.hear_unclaimed(reading, is_last);
        };
        // An error with a status answers a message. If a reply is being written, it is about a later one.
        if is_last && event.status.is_some() && self.open[index].has_output() {
            match self.open.iter().rposition(is_in_lane) {
                Some(later) if later > index => index = later,
                _ if self.open[index].interjections > 0 => {
                    self.open[index].interjections -= 1;
                    is_last = false;
                }
                _ => {}
            }
        }
        let had_output = self.open[index].has_output();
        let Turn { exchange, log, .. } = &mut self.open[index];
        log.iter().for_each(|log| log.add(Side::Origin, None, text.as_bytes()));
        exchange.bytes_down += text.len() as u64;
        exchange.reading.extend(reading);
        if let Some((charge, dearest)) = exchange.charge.as_mut().zip(self.dearest.as_ref())
            && self.is_uncertain
        {
            charge.billing = dearest.clone();
        }
        if is_last {
            let status = if event.kind == "error" { event.status.unwrap_or(400) } else { 200 };
            exchange.status = StatusCode::from_u16(status).ok();
            exchange.ran_before_error = had_output;
            exchange.outcome = Some(Outcome::Complete);
            self.open.remove(index);
        }
    }

    pub fn end(&mut self, outcome: Outcome) {
        self.socket.outcome = Some(outcome);
        let unanswered = if outcome == Outcome::Complete { Outcome::ClientClosed } else { outcome };
        for Turn { exchange, .. } in &mut self.open {
            exchange.outcome = Some(unanswered);
        }
        self.open.clear();
    }

    /// Usage is charged at once: a budget must not wait for the socket to close.
    fn hear_unclaimed(&mut self, reading: Reading, is_last: bool) {
        self.unclaimed.extend(reading);
        if is_last && self.unclaimed.usage.is_none() {
            return self.charge_unclaimed_output();
        }
        let Some(usage) = self.unclaimed.usage else { return };
        let model = std::mem::take(&mut self.unclaimed).model;
        if let Some(billing) = &self.dearest {
            self.socket.add_cost(billing.charge(&usage, model.as_deref()));
        }
        self.socket.reading.usage.get_or_insert_default().add(&usage);
        self.release_interjections();
    }

    /// Charges an estimate for a reply that no message began, and that has ended without reporting its usage.
    fn charge_unclaimed_output(&mut self) {
        let unclaimed = std::mem::take(&mut self.unclaimed);
        if unclaimed.unreported_output == 0 {
            return;
        }
        let output = Usage { output_tokens: unclaimed.unreported_output, ..Usage::default() };
        let cost = match self.interjections.pop() {
            Some(charge) => charge.settle(&unclaimed, false),
            None => self.dearest.as_ref().and_then(|billing| billing.charge(&output, unclaimed.model.as_deref())),
        };
        self.socket.add_cost(cost);
    }

    fn note_prices(&mut self, charge: Option<&BudgetCharge>) {
        let Some(BudgetCharge { billing, .. }) = charge else { return };
        let earlier = self.dearest.as_ref().unwrap_or(billing);
        self.dearest = Some(billing.clone().or_dearer(earlier));
    }
}

impl Turn {
    fn has_output(&self) -> bool {
        self.exchange.reading.unreported_output > 0
    }
}

impl Drop for Turns {
    fn drop(&mut self) {
        self.charge_unclaimed_output();
    }
}
