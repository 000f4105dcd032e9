//! The budgets that apply to a session, and what a request is told when one of them stops it.

use std::time::SystemTime;

use keyweir_broker::unix_time;
use keyweir_config::{
    Config,
    policy::Profile,
    refusal::{Reason, Refusal},
    schema::Budget,
};

use super::periods::{self, Interval};
use crate::{
    session::Session,
    store::{Amount, Limit, Money, Unit},
    text::timestamp,
};

/// A budget that applies to a request.
pub(super) struct Applied {
    pub limit: Limit,
    /// The setting that it comes from, such as `budget` or `budgets.team-a`.
    setting: String,
    /// Whether other sessions spend from it too.
    is_shared: bool,
    /// When it starts again from nothing, in seconds of Unix time.
    renews: Option<u64>,
}

/// The limits of every budget that a session of this profile is under. `explain` has no session.
pub(super) fn all(config: &Config, profile: &Profile, session: Option<&Session>) -> impl Iterator<Item = Budget> {
    let named = profile.rules.budgets.iter().filter_map(|name| Some(config.budgets.get(name)?.limit()));
    let own = session.and_then(|session| session.identity.options.budget);
    [profile.rules.budget, profile.rules.shared_budget, own].into_iter().flatten().chain(named)
}

/// The same budgets, each with the account that it counts in at this moment.
pub(super) fn applying_now(config: &Config, profile: &Profile, session: &Session) -> Vec<Applied> {
    let mut budgets = Vec::new();
    // The profile's limit for each session and the session's own both count in one account.
    let own = profile.rules.budget.into_iter().chain(session.identity.options.budget).reduce(Budget::within);
    if let Some(own) = own {
        budgets.push(Applied { is_shared: false, ..Applied::shared("budget", session.identity.account.clone(), own) });
    }
    if let Some((shared, name)) = profile.rules.shared_budget.zip(profile.name.as_ref()) {
        budgets.push(Applied::shared("shared_budget", format!("profile:{name}"), shared));
    }
    for name in &profile.rules.budgets {
        let Some(budget) = config.budgets.get(name) else { continue };
        let interval = budget.per.map(|period| Interval::containing(period, unix_time(SystemTime::now())));
        let applied = Applied::shared(&format!("budgets.{name}"), periods::account(name, interval), budget.limit());
        budgets.push(Applied { renews: interval.map(Interval::end), ..applied });
    }
    if own.is_none() && session.is_stored() && !budgets.is_empty() {
        // Its own account joins the reservation with no limit, so that a kill charges it what it charges the others.
        budgets.push(Applied::shared("budget", session.identity.account.clone(), Budget::default()));
    }
    budgets
}

impl Applied {
    fn shared(setting: &str, account: String, Budget { tokens, requests, money }: Budget) -> Self {
        let limit = Limit { account, tokens, requests, money: money.map(Money::from_units) };
        Self { limit, setting: setting.into(), is_shared: true, renews: None }
    }

    pub fn spent(&self, unit: Unit, spent: Amount) -> Refusal {
        let Self { setting, limit, .. } = self;
        let figures = match unit {
            // A shared total would tell one workload what the others have spent.
            _ if self.is_shared => String::new(),
            Unit::Tokens => format!(": it has spent {} of {}", spent.tokens, limit.tokens.unwrap_or_default()),
            Unit::Requests => format!(": it has spent {} of {}", spent.requests, limit.requests.unwrap_or_default()),
            Unit::Money => format!(": it has spent {} of {}", spent.money, limit.money.unwrap_or_default()),
        };
        let renewal = self.renews.map(|time| format!("; it renews at {}", timestamp(time))).unwrap_or_default();
        let message = format!("`{setting}` has no {} left{figures}{renewal}", unit.as_str());
        Reason::BudgetSpent.refuse(message).by_rule(self.rule(unit))
    }

    pub fn held(&self, unit: Unit) -> Refusal {
        let message =
            format!("requests under way have reserved the {} that `{}` has left", unit.as_str(), self.setting);
        Reason::RateLimited.refuse(message).by_rule(self.rule(unit))
    }

    fn rule(&self, unit: Unit) -> String {
        format!("{}.{}", self.setting, unit.as_str())
    }
}
