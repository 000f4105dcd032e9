//! Walks a statement's whole tree, and collects its kinds and its tables.

use std::{collections::HashMap, sync::Arc};

use keyweir_config::schema::StatementKind as Kind;
use pg_query::{
    LockMode,
    protobuf::{CmdType, DiscardMode, ObjectType, OnConflictAction, TransactionStmtKind, VariableSetKind},
};

use super::{
    Effect, Parser, Rejected, Statement, Summary, UNREADABLE_RULE, functions,
    plpgsql::{self, Part},
    settings::{self, Change, NewValue},
    tree::Value,
    unreadable,
};
use crate::text::label;

/// How many blocks of code may stand inside each other. Each is lexed once more for each block around it.
const MAX_BLOCK_DEPTH: usize = 3;
/// Catalogs in which a write changes a role, a password or a setting.
const GUARDED_CATALOGS: [&str; 5] = ["pg_authid", "pg_auth_members", "pg_shadow", "pg_db_role_setting", "pg_settings"];

pub(super) fn statements(parser: &mut Parser, text: &str) -> Result<Vec<Statement>, Rejected> {
    if functions::is_pg_dump_setting(text) {
        let summary = Summary { forms: ["set"].into(), ..Summary::default() };
        return Ok(vec![Statement { summary, ..Statement::default() }]);
    }
    parser.parse(text)?.iter().map(|tree| Walk::new(parser, 0).statement(tree)).collect()
}

struct Walk<'a> {
    parser: &'a mut Parser,
    /// How many blocks of code are around the statement.
    depth: usize,
    found: Statement,
    /// The names of the `WITH` queries in scope, and how many have each. Such a name is not a table's.
    with_queries: HashMap<String, usize>,
}

impl<'a> Walk<'a> {
    fn new(parser: &'a mut Parser, depth: usize) -> Self {
        Self { parser, depth, found: Statement::default(), with_queries: HashMap::new() }
    }

    fn statement(mut self, tree: &Value) -> Result<Statement, Rejected> {
        // These only say how the query inside them is run.
        let mut query = tree;
        while matches!(query.name(), "ExplainStmt" | "PrepareStmt" | "DeclareCursorStmt" | "CopyStmt") {
            query = query.get("query");
        }
        // A SELECT further down is a part of its statement, as the VALUES of an INSERT are.
        if query.name() == "SelectStmt" {
            self.kind(Kind::Select);
        }
        self.visit(tree)?;
        self.found.effect = effect_of(tree, &self.found.summary);
        Ok(self.found)
    }

    fn visit(&mut self, value: &Value) -> Result<(), Rejected> {
        let Value::Node(node) = value else { return value.items().iter().try_for_each(|item| self.visit(item)) };
        // `FOR UPDATE OF` only repeats names from `FROM`, which may be aliases.
        if node.name == "LockingClause" {
            return Ok(());
        }
        if node.name.ends_with("Stmt") {
            self.note_statement(value)?;
        } else {
            self.note_part(value)?;
        }
        let names = self.enter_with_queries(value.get("with_clause"))?;
        for (_, field) in node.fields.iter().filter(|(name, _)| *name != "with_clause") {
            self.visit(field)?;
        }
        for name in names {
            self.with_queries.entry(name.into()).and_modify(|count| *count -= 1);
        }
        Ok(())
    }

    /// Visits the queries of a `WITH`, and brings their names into scope. Unless it is recursive, each query sees only
    /// those before it.
    fn enter_with_queries<'t>(&mut self, clause: &'t Value) -> Result<Vec<&'t str>, Rejected> {
        let (queries, is_recursive) = (clause.get("ctes").items(), clause.get("recursive").is_set());
        let names: Vec<_> = queries.iter().map(|query| query.get("ctename").text()).collect();
        for (query, name) in queries.iter().zip(&names) {
            if !is_recursive {
                self.visit(query)?;
            }
            *self.with_queries.entry((*name).into()).or_default() += 1;
        }
        if is_recursive {
            self.visit(clause.get("ctes"))?;
        }
        Ok(names)
    }

    fn note_statement(&mut self, node: &Value) -> Result<(), Rejected> {
        match node.name() {
            "SelectStmt" | "ReturnStmt" => {}
            "InsertStmt" => self.note_write(node, Kind::Insert)?,
            "UpdateStmt" => self.note_write(node, Kind::Update)?,
            "DeleteStmt" => self.note_write(node, Kind::Delete)?,
            "MergeStmt" => self.note_merge(node)?,
            "CopyStmt" => self.note_copy(node)?,
            "TruncateStmt" => self.kind(Kind::Truncate),
            "CallStmt" => self.kind(Kind::Call),
            "DoStmt" => {
                self.kind(Kind::Do);
                self.note_code(node.get("args"))?;
            }
            "ListenStmt" => self.kind(Kind::Select),
            "NotifyStmt" => self.kind(Kind::Notify),
            // Any SELECT takes this lock too. pg_dump takes it ahead.
            "LockStmt" if node.get("mode").is(LockMode::AccessShareLock) => self.kind(Kind::Select),
            "LockStmt" => self.kind(Kind::Lock),

            "TransactionStmt" => self.note_transaction(node)?,
            "VariableSetStmt" => self.note_set(node)?,
            "ConstraintsSetStmt" => self.form("set"),
            "VariableShowStmt" => self.form("show"),
            "ExplainStmt" => self.form("explain"),
            "DeclareCursorStmt" => self.form("declare"),
            "FetchStmt" => self.form("fetch"),
            "ClosePortalStmt" => self.form("close"),
            "UnlistenStmt" => self.form("unlisten"),
            "DiscardStmt" => self.form("discard"),
            "PrepareStmt" | "ExecuteStmt" | "DeallocateStmt" if self.depth > 0 => {
                return Err(unreadable("a block of code uses a prepared statement"));
            }
            "PrepareStmt" => self.form("prepare"),
            "DeallocateStmt" => self.form("deallocate"),
            "ExecuteStmt" => {
                self.form("execute");
                self.found.executes = Some(node.get("name").text().into());
            }

            "CreateRoleStmt" | "AlterRoleStmt" | "AlterRoleSetStmt" | "DropRoleStmt" | "GrantRoleStmt" => {
                return Err(settings::role_change().into());
            }
            "RenameStmt" if node.get("rename_type").is(ObjectType::ObjectRole) => {
                return Err(settings::role_change().into());
            }
            "CreateFunctionStmt" => {
                self.kind(Kind::Create);
                self.note_code(node.get("options"))?;
            }
            "DropStmt" => self.note_drop(node),
            name => self.kind(kind_by_name(name).ok_or_else(|| unreadable("its kind is unknown"))?),
        }
        Ok(())
    }

    fn note_part(&mut self, node: &Value) -> Result<(), Rejected> {
        match node.name() {
            "RangeVar" => {
                let is_in_scope = self.with_queries.get(node.get("relname").text()).is_some_and(|count| *count > 0);
                if node.get("schemaname").is_set() || !is_in_scope {
                    self.note_table(node);
                }
            }
            "IntoClause" => self.kind(Kind::Create),
            "OnConflictClause" if node.get("action").is(OnConflictAction::OnconflictUpdate) => self.kind(Kind::Update),
            "FuncCall" => self.note_call(last_name(node.get("funcname")), node.get("args").items())?,
            // `(x).f` and `x.f` are other ways to write `f(x)`.
            "AIndirection" => {
                for name in node.get("indirection").items() {
                    self.note_call(name.get("sval").text(), &[])?;
                }
            }
            "ColumnRef" if node.get("fields").items().len() > 1 => {
                self.note_call(last_name(node.get("fields")), &[])?
            }
            // An aggregate, an operator or a cast would give a function another name.
            "DefElem" => self.note_call(last_name(node.get("arg")), &[Value::Absent])?,
            "ObjectWithArgs" => self.note_call(last_name(node.get("objname")), &[Value::Absent])?,
            _ => {}
        }
        Ok(())
    }

    fn note_write(&mut self, node: &Value, kind: Kind) -> Result<(), Rejected> {
        let target = node.get("relation");
        if GUARDED_CATALOGS.contains(&target.get("relname").text()) {
            return Err(settings::role_change().into());
        }
        // A write goes to the table, even where a `WITH` query has the same name.
        self.note_table(target);
        self.kind(kind);
        Ok(())
    }

    fn note_merge(&mut self, node: &Value) -> Result<(), Rejected> {
        self.form("merge");
        for clause in node.get("merge_when_clauses").items() {
            let kind = match clause.get("command_type") {
                action if action.is(CmdType::CmdInsert) => Kind::Insert,
                action if action.is(CmdType::CmdDelete) => Kind::Delete,
                action if action.is(CmdType::CmdNothing) => Kind::Select,
                _ => Kind::Update,
            };
            self.note_write(node, kind)?;
        }
        Ok(())
    }

    fn note_copy(&mut self, node: &Value) -> Result<(), Rejected> {
        self.form("copy");
        if node.get("filename").is_set() || node.get("is_program").is_set() {
            self.kind(Kind::Admin);
        }
        if node.get("is_from").is_set() {
            self.note_write(node, Kind::Insert)?;
        } else if node.get("relation").is_set() {
            self.kind(Kind::Select);
        }
        Ok(())
    }

    fn note_transaction(&mut self, node: &Value) -> Result<(), Rejected> {
        use TransactionStmtKind::*;
        match TransactionStmtKind::try_from(node.get("kind").number() as i32) {
            Ok(TransStmtBegin | TransStmtStart) => self.form("begin"),
            Ok(TransStmtCommit) => self.form("commit"),
            Ok(TransStmtRollback | TransStmtRollbackTo) => self.form("rollback"),
            Ok(TransStmtSavepoint | TransStmtRelease) => self.form("savepoint"),
            // A prepared transaction outlives its connection, and may be another client's.
            _ => self.kind(Kind::Admin),
        }
        self.note_transaction_modes(node.get("options"))
    }

    fn note_transaction_modes(&mut self, modes: &Value) -> Result<(), Rejected> {
        for mode in modes.items() {
            self.note_setting(mode.get("defname").text(), Some(mode.get("arg")))?;
        }
        Ok(())
    }

    fn note_set(&mut self, node: &Value) -> Result<(), Rejected> {
        self.form("set");
        let (name, values) = (node.get("name").text(), node.get("args"));
        match VariableSetKind::try_from(node.get("kind").number() as i32) {
            Ok(VariableSetKind::VarSetMulti) => self.note_transaction_modes(values),
            Ok(VariableSetKind::VarSetDefault | VariableSetKind::VarReset | VariableSetKind::VarResetAll) => {
                self.note_change(name, NewValue::Default)
            }
            _ => self.note_setting(name, values.items().first()),
        }
    }

    fn note_setting(&mut self, name: &str, value: Option<&Value>) -> Result<(), Rejected> {
        let constant = value.and_then(Value::constant);
        self.note_change(name, constant.as_deref().map_or(NewValue::Unknown, NewValue::Text))
    }

    fn note_change(&mut self, name: &str, value: NewValue<'_>) -> Result<(), Rejected> {
        self.found.summary.lifts_read_only |= settings::check(name, value)? == Change::LiftsReadOnly;
        Ok(())
    }

    fn note_call(&mut self, function: &str, arguments: &[Value]) -> Result<(), Rejected> {
        if functions::runs_sql(function) {
            return Err(unreadable(&format!("`{function}` runs SQL that it is given as a value")));
        }
        if function == "set_config" && !arguments.is_empty() {
            let name = arguments.first().and_then(Value::constant).filter(|name| !name.contains('\\'));
            let name = name.ok_or_else(|| unreadable("`set_config` must be given the setting's name as a constant"))?;
            self.note_setting(&name, arguments.get(1))?;
        }
        self.found.summary.kinds.extend(functions::kind(function));
        Ok(())
    }

    /// Reads the body of a `DO` block or of a function. Whoever stores a function can call it next, so the statements in
    /// it count as this one's.
    fn note_code(&mut self, options: &Value) -> Result<(), Rejected> {
        if self.depth >= MAX_BLOCK_DEPTH {
            return Err(unreadable("its blocks of code are nested too deeply"));
        }
        let language = option_texts(options, "language").last().unwrap_or("plpgsql");
        for body in option_texts(options, "as") {
            let parts = match language {
                "sql" => vec![Ok(Part { sql: body.into(), is_expression: false })],
                "plpgsql" => plpgsql::parts(body, &self.parser.scan(body)?),
                _ => vec![Err(unreadable("it has code in a language other than SQL and PL/pgSQL"))],
            };
            for part in parts {
                match part.and_then(|part| self.read_part(&part)) {
                    Ok(summary) => self.found.summary.add(&summary),
                    Err(rejected) if rejected.refusal.rule.as_deref() == Some(UNREADABLE_RULE) => {
                        self.found.summary.unreadable_code.get_or_insert(rejected.refusal.message);
                    }
                    Err(rejected) => return Err(rejected),
                }
            }
        }
        Ok(())
    }

    fn read_part(&mut self, part: &Part) -> Result<Summary, Rejected> {
        let mut summary = Summary::default();
        for tree in self.parser.parse(&part.sql)? {
            let mut walk = Walk::new(self.parser, self.depth + 1);
            let found = if part.is_expression { walk.visit(&tree).map(|()| walk.found) } else { walk.statement(&tree) };
            summary.add(&found?.summary);
        }
        Ok(summary)
    }

    fn note_drop(&mut self, node: &Value) {
        use ObjectType::{ObjectForeignTable, ObjectMatview, ObjectSequence, ObjectTable, ObjectView};
        self.kind(Kind::Drop);
        let tables = [ObjectTable, ObjectView, ObjectMatview, ObjectForeignTable, ObjectSequence];
        if tables.into_iter().any(|kind| node.get("remove_type").is(kind)) {
            for object in node.get("objects").items() {
                self.note_name(object.items().iter().map(|part| part.get("sval").text()));
            }
        }
    }

    fn note_table(&mut self, table: &Value) {
        self.note_name(["schemaname", "relname"].into_iter().map(|part| table.get(part).text()));
    }

    fn note_name<'t>(&mut self, parts: impl Iterator<Item = &'t str>) {
        let parts: Vec<_> = parts.filter(|part| !part.is_empty()).collect();
        self.found.summary.tables.insert(label(&parts.join(".")).into());
    }

    fn kind(&mut self, kind: Kind) {
        self.found.summary.kinds.insert(kind);
    }

    fn form(&mut self, form: &'static str) {
        self.found.summary.forms.insert(form);
    }
}

/// The kind of a statement that needs no closer look, by its type in the parser.
fn kind_by_name(name: &str) -> Option<Kind> {
    Some(match name {
        "VacuumStmt" | "ClusterStmt" | "ReindexStmt" | "RefreshMatViewStmt" => Kind::Maintain,
        "AlterSystemStmt" | "CheckPointStmt" | "LoadStmt" => Kind::Admin,
        "GrantStmt" | "AlterDefaultPrivilegesStmt" => Kind::Grant,
        "IndexStmt" | "ViewStmt" | "RuleStmt" | "DefineStmt" | "CompositeTypeStmt" => Kind::Create,
        "ImportForeignSchemaStmt" => Kind::Create,
        "RenameStmt" | "CommentStmt" | "SecLabelStmt" | "ReplicaIdentityStmt" | "ReassignOwnedStmt" => Kind::Alter,
        _ if name.starts_with("Create") => Kind::Create,
        _ if name.starts_with("Alter") => Kind::Alter,
        _ if name.starts_with("Drop") => Kind::Drop,
        _ => return None,
    })
}

fn effect_of(tree: &Value, summary: &Summary) -> Effect {
    let name = || tree.get("name").text().to_owned();
    match tree.name() {
        "TransactionStmt" if tree.get("kind").is(TransactionStmtKind::TransStmtCommit) => Effect::Commit,
        "TransactionStmt" => Effect::Transaction,
        "CopyStmt" if tree.get("is_from").is_set() && !tree.get("filename").is_set() => Effect::CopyIn,
        "PrepareStmt" => {
            let mut summary = summary.clone();
            summary.forms.remove("prepare");
            Effect::Prepare(name(), Arc::new(Statement { summary, ..Statement::default() }))
        }
        "DeallocateStmt" => Effect::Deallocate(tree.get("name").is_set().then(name)),
        "DiscardStmt" if tree.get("target").is(DiscardMode::DiscardAll) => Effect::Deallocate(None),
        _ => Effect::None,
    }
}

/// The texts that a list of options gives for `name`.
fn option_texts<'t>(options: &'t Value, name: &'t str) -> impl Iterator<Item = &'t str> {
    let named = options.items().iter().filter(move |option| option.get("defname").text() == name);
    named.map(|option| last_name(option.get("arg")))
}

/// The last part of a name that may have a schema, in each of the forms that the parser gives one.
fn last_name(name: &Value) -> &str {
    let parts = if name.name() == "TypeName" { name.get("names") } else { name };
    parts.items().last().unwrap_or(parts).get("sval").text()
}
