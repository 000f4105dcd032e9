//! Charges the replies on a WebSocket that no message is waiting for.
//!
//! A steer can cause such a reply. Another is one that goes on after it was taken to have failed.

use crate::{
    audit::record::Usage,
    inspect::usage::Reading,
    relay::path::Exchange,
    session::budget::{Billing, BudgetCharge},
};

/// The most reservations that are kept. Past it, the oldest is given back.
const MAX_RESERVATIONS: usize = 64;

pub(super) struct Unclaimed {
    /// The socket's own exchange, whose record has the usage and the cost.
    pub socket: Exchange,
    /// The dearest prices that the socket has used.
    pub dearest: Option<Billing>,
    /// The reservations of the messages that may cause such a reply.
    reservations: Vec<BudgetCharge>,
    /// What the present one has told so far.
    reading: Reading,
    /// Whether an error has come, and no output since.
    may_have_failed: bool,
}

impl Unclaimed {
    pub fn new(socket: Exchange) -> Self {
        Self { socket, dearest: None, reservations: Vec::new(), reading: Reading::default(), may_have_failed: false }
    }

    pub fn note_prices(&mut self, charge: Option<&BudgetCharge>) {
        let Some(BudgetCharge { billing, .. }) = charge else { return };
        let earlier = self.dearest.as_ref().unwrap_or(billing);
        self.dearest = Some(billing.clone().or_dearer(earlier));
    }

    /// Keeps the reservation of a message that may cause a reply.
    pub fn expect(&mut self, charge: Option<BudgetCharge>) {
        self.reservations.extend(charge);
        self.reservations.drain(..self.reservations.len().saturating_sub(MAX_RESERVATIONS));
    }

    /// Gives back one reservation, since the provider has said that its message causes no reply.
    pub fn expect_one_less(&mut self) {
        self.reservations.pop();
    }

    /// Gives back the reservations, unless a reply is still being written. A new turn must not wait for them.
    pub fn expect_none(&mut self) {
        if self.may_have_failed {
            self.charge_estimate();
        }
        if !self.reading.has_unreported_output() {
            self.reservations.clear();
        }
    }

    /// Takes what the meter found in one message. `has_ended` says that the reply can neither go on nor report more.
    ///
    /// Usage is charged at once: a budget must not wait for the socket to close.
    pub fn hear(&mut self, reading: Reading, has_ended: bool) {
        self.may_have_failed = reading.has_error || (self.may_have_failed && !reading.has_unreported_output());
        self.reading.extend(reading);
        if let Some(usage) = self.reading.usage {
            let model = std::mem::take(&mut self.reading).model;
            self.charge(&usage, model.as_deref());
            self.socket.reading.usage.get_or_insert_default().add(&usage);
            self.reservations.clear();
        } else if has_ended {
            self.charge_estimate();
        }
    }

    /// For a reply that has ended without reporting its usage.
    fn charge_estimate(&mut self) {
        let reading = std::mem::take(&mut self.reading);
        if !reading.has_unreported_output() {
            return;
        }
        if let Some(reservation) = self.reservations.pop() {
            return self.socket.add_cost(reservation.settle(&reading, false));
        }
        self.charge(&Usage { output_tokens: reading.unreported_output, ..Usage::default() }, reading.model.as_deref());
    }

    fn charge(&mut self, usage: &Usage, model: Option<&str>) {
        if let Some(billing) = &self.dearest {
            self.socket.add_cost(billing.charge(usage, model));
        }
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        self.charge_estimate();
    }
}
