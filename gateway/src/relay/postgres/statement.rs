//! A statement, as the request path sees it.

use std::{collections::HashSet, sync::Arc};

use bytes::Bytes;
use keyweir_broker::placeholder::Placeholder;
use keyweir_config::{
    path::Path,
    policy::{Provider, Target},
    refusal::{Reason, Refusal},
    schema::Mode,
};
use parking_lot::Mutex;

use super::{
    Database,
    error::UNKNOWN_NAME_RULE,
    parser_threads,
    pipeline::{NameChange, Pipeline, Prepared},
    wire::{Name, Parameters},
};
use crate::{
    inspect::{
        sql::{self, Effect, Statement, Summary, UNREADABLE_RULE, rules},
        usage::Demand,
    },
    memory::MemoryReservation,
    relay::path::{Call, Context, Permitted, Report, RequestLine},
    session::approvals::Content,
};

/// A record names this many tables, and counts the rest.
const MAX_RECORDED_TABLES: usize = 31;

/// The statements of one message. They pass or are refused together, and have one record.
pub struct StatementCall<'a> {
    database: &'a Database,
    text: Bytes,
    /// The statements of `text`, once it has been read.
    pub(super) statements: Option<Vec<Statement>>,
    pub(super) parameters: Parameters,
    /// False for a statement that is only prepared. It is judged again each time that it runs.
    pub(super) runs: bool,
    pub(super) batch: Batch,
    /// Knows the connection's prepared statements.
    pub(super) pipeline: Option<&'a Mutex<Pipeline>>,
    /// The prepared statements that it runs with `EXECUTE`, where an earlier message made them.
    pub(super) executed: Vec<Arc<Prepared>>,
    /// The parser's own words, which only the workload may see.
    pub(super) syntax_error: Option<String>,
    approval_scope: Option<String>,
}

/// What has been sent since the server last reported its settings. A function may have changed one meanwhile.
#[derive(Clone, Copy, Default)]
pub(super) struct Batch {
    /// Whether a function may have run. JDBC's `BEGIN`, which it sends with a transaction's first query, runs none.
    pub has_run: bool,
    pub has_committed: bool,
}

impl<'a> StatementCall<'a> {
    /// A simple query on a new connection.
    pub fn new(database: &'a Database, text: Bytes) -> Self {
        Self {
            database,
            text,
            statements: None,
            parameters: Parameters::new(),
            runs: true,
            batch: Batch::default(),
            pipeline: None,
            executed: Vec::new(),
            syntax_error: None,
            approval_scope: None,
        }
    }

    async fn read(&mut self, context: Context<'_>) -> Result<Vec<Statement>, Refusal> {
        if let Some(statements) = self.statements.take() {
            return Ok(statements);
        }
        if self.batch.has_run && sql::depends_on_settings(&self.text) {
            let message = "in a pipeline, a text that has a backslash before a quote or after a character outside ASCII \
                           must follow a Sync; send the value as a parameter";
            return Err(Reason::StatementNotAllowed.refuse(message).by_rule(UNREADABLE_RULE));
        }
        parser_threads::read(self.text.clone(), context.buffer_memory()).await.map_err(|rejected| {
            self.syntax_error = rejected.syntax_error;
            *rejected.refusal
        })
    }

    /// What the statements do together. `EXECUTE` does whatever its prepared statement does.
    fn summarise(&mut self, statements: &[Statement]) -> Result<Summary, Refusal> {
        let mut summary = Summary::default();
        if !self.runs {
            summary.forms.insert("prepare");
        }
        // The names whose statements the summary covers already.
        let mut covered = HashSet::new();
        for statement in statements {
            summary.add(&statement.summary);
            if let Effect::Prepare(name, _) = &statement.effect {
                covered.insert(Name::statement(name.as_bytes())?);
            }
            if let Some(name) = statement.executes.as_ref().filter(|_| self.runs) {
                let name = Name::statement(name.as_bytes())?;
                if covered.insert(name.clone()) {
                    let prepared = self.executable(&name)?;
                    summary.add(&prepared.statement.summary);
                    self.executed.push(prepared);
                }
            }
        }
        Ok(summary)
    }

    fn executable(&self, name: &Name) -> Result<Arc<Prepared>, Refusal> {
        let prepared = self.pipeline.and_then(|pipeline| pipeline.lock().find(name)).ok_or_else(unknown_name)?;
        if !matches!(prepared.statement, Statement { effect: Effect::None, executes: None, .. }) {
            let message = "EXECUTE cannot run a statement that controls the connection";
            return Err(Reason::StatementNotAllowed.refuse(message).by_rule(UNREADABLE_RULE));
        }
        Ok(prepared)
    }

    fn check_read_only(&self, statements: &[Statement], summary: &Summary) -> Result<(), Refusal> {
        if summary.lifts_read_only {
            return Err(rules::read_only_refusal());
        }
        let mut batch = self.batch;
        statements.iter().try_for_each(|statement| batch.add_read_only(statement))
    }
}

impl Batch {
    /// A function may have turned the read-only default off, which a `COMMIT` puts into effect. The server's report
    /// would come too late for a statement that follows in the same batch.
    pub fn add_read_only(&mut self, statement: &Statement) -> Result<(), Refusal> {
        match statement.effect {
            Effect::Commit => self.has_committed = true,
            Effect::Transaction => {}
            _ if self.has_committed => {
                let message = "on a read-only connection, send what follows a COMMIT as a query of its own";
                return Err(Reason::StatementNotAllowed.refuse(message).by_rule("read_only"));
            }
            _ => {}
        }
        Ok(())
    }
}

impl Call for StatementCall<'_> {
    fn line(&self) -> RequestLine {
        self.database.line()
    }

    fn target(&self) -> Result<Target, Refusal> {
        Ok(self.database.target.clone())
    }

    fn mode(&self) -> Mode {
        Mode::Postgres
    }

    fn is_meant_for(&self, provider: &Provider, _: Option<&Placeholder>, _: &Path<'_>) -> bool {
        provider.rules.mode == Mode::Postgres
    }

    async fn inspect(
        &mut self,
        context: Context<'_>,
        request: &Permitted<'_>,
        report: &mut Report,
    ) -> Result<Option<Demand>, Refusal> {
        let provider = request.permit.provider();
        rules::check_database(provider, &self.database.name)?;
        let statements = self.read(context).await?;
        let summary = self.summarise(&statements)?;
        report.notes.subject.statements = summary.words();
        report.notes.subject.tables = recorded_tables(&summary);

        report.warning = rules::check_statements(provider, &summary, context.has_warn())?;
        if self.runs {
            if rules::is_read_only(provider, context.has_warn()) {
                self.check_read_only(&statements, &summary)?;
            }
            self.approval_scope = rules::approval_scope(provider, &summary);
        }
        self.statements = Some(statements);
        Ok(None)
    }

    fn scope_to_approve(&self) -> Option<String> {
        self.approval_scope.clone()
    }

    /// The text, and then each parameter and each prepared statement that it runs, as comments.
    async fn hold_content(&mut self, context: Context<'_>) -> Result<Content, Refusal> {
        if self.parameters.is_empty() && self.executed.is_empty() {
            return Ok(Content { body: self.text.clone(), ..Content::default() });
        }
        let (mut body, mut memory) = (Vec::new(), context.buffer_memory());
        let mut add = |label: &str, text: &[u8]| {
            memory.grow(label.len() + text.len()).map(|()| body.extend(label.as_bytes().iter().chain(text)))
        };
        add("", &self.text)?;
        for (number, value) in (1..).zip(&self.parameters) {
            let label = format!("\n-- ${number} = ");
            match value {
                None => add(&label, b"NULL")?,
                Some(value) if is_text(value) => add(&label, value)?,
                Some(value) => add(&format!("{label}\\x"), hex::encode(value).as_bytes())?,
            }
        }
        for prepared in &self.executed {
            add("\n-- prepared by: ", &prepared.text)?;
        }
        Ok(Content { body: memory.hold(body.into()), ..Content::default() })
    }
}

/// What a statement that succeeds does to the names of prepared statements. `text` is that of its whole message.
pub(super) fn name_change(
    statement: &Statement,
    text: &Bytes,
    memory: MemoryReservation,
) -> Result<Option<NameChange>, Refusal> {
    Ok(match &statement.effect {
        Effect::Prepare(name, inner) => {
            let prepared = Prepared::new(text.clone(), Statement::clone(inner), None, memory)?;
            Some(NameChange::Define(Name::statement(name.as_bytes())?, prepared))
        }
        Effect::Deallocate(Some(name)) => Some(NameChange::Forget(Name::statement(name.as_bytes())?)),
        Effect::Deallocate(None) => Some(NameChange::ForgetStatements),
        _ => None,
    })
}

pub(super) fn unknown_name() -> Refusal {
    Reason::StatementNotAllowed.refuse("the prepared statement does not exist").by_rule(UNKNOWN_NAME_RULE)
}

fn recorded_tables(summary: &Summary) -> Vec<String> {
    let mut tables: Vec<_> = summary.tables.iter().take(MAX_RECORDED_TABLES).cloned().collect();
    if summary.tables.len() > tables.len() {
        tables.push(format!("[{} more]", summary.tables.len() - tables.len()));
    }
    tables
}

fn is_text(value: &[u8]) -> bool {
    str::from_utf8(value)
        .is_ok_and(|text| !text.contains(|letter: char| letter.is_control() && !letter.is_whitespace()))
}
