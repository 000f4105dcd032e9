//! What a session, a profile's sessions, and the profiles of a named budget may spend on models.
//!
//! A request reserves its largest cost before it leaves, and is charged its real cost when it ends. It may reserve as
//! long as the budget has anything left, so a budget is passed by one request at most.

mod limits;
pub mod periods;
mod pricing;
mod running_cost;

use std::{sync::Arc, time::Duration};

use keyweir_config::{
    Config,
    policy::Profile,
    refusal::{Reason, Refusal},
};

pub use self::running_cost::RunningCost;
use self::{limits::Applied, pricing::Pricing};
use super::Session;
use crate::{
    audit::record::Usage,
    inspect::usage::{BYTES_PER_TOKEN, Demand, Reading},
    store::{Amount, Money, Reservation, Reserved, StoreError},
};

/// How long a request waits for others to give back what they have reserved, before it gets 429.
const MAX_WAIT: Duration = Duration::from_secs(20);
/// How often a waiting request looks again, since another process may hold the reservations.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Whom a request is charged to, and at which prices.
#[derive(Clone)]
pub struct Billing {
    session: Arc<Session>,
    /// Those of the moment at which the request left, so it is charged to the period that admitted it.
    accounts: Vec<String>,
    pricing: Pricing,
}

/// A request that the budgets have admitted.
pub struct BudgetCharge {
    pub billing: Billing,
    /// What is charged for input that the reply does not report. It is nothing for a request that names no model.
    input_estimate: u64,
    output_limit: u64,
    /// `None` where no budget applies.
    _reservation: Option<Reservation>,
}

/// Whether a request must be read for its cost, and its provider be asked to report usage.
///
/// Only a `run` with no budget and no prices goes without, since nothing there would keep the answer.
pub fn needs_usage(config: &Config, profile: &Profile, session: Option<&Session>) -> bool {
    config.has_prices()
        || session.is_some_and(Session::is_stored)
        || limits::all(config, profile, session).any(|budget| budget.tokens.is_some())
}

/// Refuses a request whose cost a budget of money could not count. It needs no session, so `explain` calls it too.
pub fn check_priced(
    config: &Config,
    profile: &Profile,
    session: Option<&Session>,
    demand: &Demand,
) -> Result<(), Refusal> {
    let counts_money = limits::all(config, profile, session).any(|budget| budget.money.is_some());
    if counts_money { pricing::check_complete(config, demand) } else { Ok(()) }
}

/// Reserves the request's largest cost under each budget that applies.
///
/// With no budget, the request waits for no database. A stored session is still charged afterwards, so that its
/// spending can be shown, and where there are prices, any session counts its cost.
pub async fn reserve(
    session: &Arc<Session>,
    config: &Config,
    profile: &Profile,
    demand: &Demand,
) -> Result<Option<BudgetCharge>, Refusal> {
    let budgets = limits::applying_now(config, profile, session);
    if budgets.is_empty() && !session.is_stored() && !config.has_prices() {
        return Ok(None);
    }

    let (pricing, largest) = (Pricing::new(config, demand), demand.largest_usage());
    let largest_cost = Amount { tokens: largest.total(), requests: 0, money: pricing.largest_cost(&largest) };
    let reservation =
        if budgets.is_empty() { None } else { Some(Box::pin(wait_for_room(session, &budgets, largest_cost)).await?) };

    let mut accounts: Vec<String> = budgets.into_iter().map(|budget| budget.limit.account).collect();
    let own_account = &session.identity.account;
    if session.is_stored() && !accounts.contains(own_account) {
        // A reservation counts the request only in the accounts that have a budget.
        session.gateway.store.charge(own_account, Amount { requests: 1, ..Amount::default() });
        accounts.push(own_account.clone());
    }
    let billing = Billing { session: session.clone(), accounts, pricing };
    let input_estimate = if demand.models.is_empty() { 0 } else { demand.input_bytes / BYTES_PER_TOKEN };
    Ok(Some(BudgetCharge { billing, input_estimate, output_limit: largest.output_tokens, _reservation: reservation }))
}

impl BudgetCharge {
    /// Charges a request that may have run, and gives back its reservation. It returns the cost, if known.
    ///
    /// Where the reply was cut short, ends in an error or reports nothing, the rest is estimated. Otherwise a client
    /// could get its output for nothing, by hanging up just before the usage comes.
    pub fn settle(self, reading: &Reading, is_complete: bool) -> Option<Money> {
        let mut usage = reading.usage.unwrap_or_default();
        if !is_complete || reading.has_error || reading.usage.is_none() {
            if usage.total() == usage.output_tokens {
                usage.input_tokens = self.input_estimate;
            }
            let room = self.output_limit.saturating_sub(usage.output_tokens);
            usage.output_tokens += reading.unreported_output.min(room);
        }
        self.billing.charge(&usage, reading.model.as_deref())
    }
}

impl Billing {
    /// Charges what a reply has used, and returns its cost if there is a price. `answered_by` is the reply's model.
    pub fn charge(&self, usage: &Usage, answered_by: Option<&str>) -> Option<Money> {
        let gateway = &self.session.gateway;
        let config = &gateway.active().config;
        let money = self.pricing.cost(config, usage, answered_by);
        let has_price = self.pricing.has_price(config, answered_by);
        self.session.cost.add(money, usage.total() == 0 || has_price);
        for account in &self.accounts {
            gateway.store.charge(account, Amount { tokens: usage.total(), requests: 0, money });
        }
        has_price.then_some(money)
    }

    /// For usage that could belong to either of two requests: it is charged at the dearer one's prices.
    pub fn or_dearer(mut self, other: &Self) -> Self {
        self.pricing.include(&other.pricing);
        self
    }
}

async fn wait_for_room(session: &Session, budgets: &[Applied], cost: Amount) -> Result<Reservation, Refusal> {
    let store = &session.gateway.store;
    let mut held_back = match try_reserve(session, budgets, cost).await? {
        Ok(reservation) => return Ok(reservation),
        Err(refusal) => refusal,
    };
    let deadline = tokio::time::Instant::now() + MAX_WAIT;
    // A session's requests wait in line, so that a release wakes one of them and not all.
    let Ok(_turn) = tokio::time::timeout_at(deadline, session.budget_queue.lock()).await else { return Err(held_back) };
    while tokio::time::Instant::now() < deadline {
        let released = store.next_release();
        held_back = match try_reserve(session, budgets, cost).await? {
            Ok(reservation) => return Ok(reservation),
            Err(refusal) => refusal,
        };
        let _ = tokio::time::timeout(POLL_INTERVAL, released).await;
    }
    Err(held_back)
}

/// The outer refusal is final. The inner one is for a request that only reservations hold back.
async fn try_reserve(
    session: &Session,
    budgets: &[Applied],
    cost: Amount,
) -> Result<Result<Reservation, Refusal>, Refusal> {
    let limits = budgets.iter().map(|budget| budget.limit.clone()).collect();
    match session.in_turn_at_store(session.gateway.store.reserve(limits, cost)).await.map_err(store_unavailable)? {
        Reserved::Granted(reservation) => Ok(Ok(reservation)),
        Reserved::Held { index, unit } => Ok(Err(budgets[index].held(unit))),
        Reserved::Spent { index, unit, spent } => Err(budgets[index].spent(unit, spent)),
    }
}

/// The store's own words may name its files, so they go to the gateway's log and not to the workload.
fn store_unavailable(_: StoreError) -> Refusal {
    Reason::StoreUnavailable.refuse("the budget cannot be counted while the gateway's database is not available")
}
