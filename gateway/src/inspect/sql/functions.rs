//! The functions of PostgreSQL and of its own extensions that do more than a `SELECT` seems to.

use keyweir_config::schema::StatementKind::{self, Admin, Call, Delete, Insert, Notify, Update};

/// pg_dump sends this, with a list of relation kinds between the two parts.
const PG_DUMP_SETTING: (&str, &str) =
    ("SELECT set_config(name, '", "', false) FROM pg_settings WHERE name = 'restrict_nonsystem_relation_kind'");

/// Whether the function runs SQL that it is given as a value, which the gateway cannot read.
pub(super) fn runs_sql(name: &str) -> bool {
    matches!(name, "query_to_xml" | "query_to_xmlschema" | "query_to_xml_and_xmlschema" | "ts_stat" | "ts_rewrite")
}

/// The kind of statement that a call of the function counts as.
pub(super) fn kind(name: &str) -> Option<StatementKind> {
    Some(match name {
        "lo_creat" | "lo_create" | "lo_from_bytea" => Insert,
        "lo_put" | "lowrite" | "lo_truncate" | "lo_truncate64" => Update,
        "setval" => Update,
        "lo_unlink" => Delete,
        "pg_notify" => Notify,
        // These extensions run SQL that they are given, too.
        "connectby" | "xpath_table" | "crosstab" | "crosstab2" | "crosstab3" | "crosstab4" => Call,
        "dblink" | "dblink_exec" | "dblink_open" | "dblink_send_query" | "dblink_connect" | "dblink_connect_u" => Call,
        "lo_import" | "lo_export" | "pg_read_file" | "pg_read_binary_file" => Admin,
        "pg_cancel_backend" | "pg_terminate_backend" | "pg_reload_conf" | "pg_rotate_logfile" => Admin,
        "pg_promote" | "pg_switch_wal" | "pg_start_backup" | "pg_stop_backup" | "pg_backup_start" => Admin,
        "pg_backup_stop" | "pg_create_restore_point" | "pg_drop_replication_slot" => Admin,
        "pg_replication_slot_advance" | "pg_logical_emit_message" | "pg_stat_statements_reset" => Admin,
        "pg_create_logical_replication_slot" | "pg_create_physical_replication_slot" => Admin,
        "pg_copy_logical_replication_slot" | "pg_copy_physical_replication_slot" => Admin,
        "pg_file_write" | "pg_file_rename" | "pg_file_unlink" | "pg_wal_replay_pause" | "pg_wal_replay_resume" => Admin,
        _ if name.starts_with("pg_stat_reset") || name.starts_with("pg_logical_slot_get_") => Admin,
        _ => return None,
    })
}

/// Whether this is the one query in which pg_dump calls `set_config` with a name that is not a constant.
pub(super) fn is_pg_dump_setting(text: &str) -> bool {
    let value = text.strip_prefix(PG_DUMP_SETTING.0).and_then(|rest| rest.strip_suffix(PG_DUMP_SETTING.1));
    value.is_some_and(|value| value.bytes().all(|byte| byte.is_ascii_lowercase() || b", -".contains(&byte)))
}
