//! `[dialects.NAME]` and `[shapes.NAME]` as they are written.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{endpoint::Endpoint, glob::Glob, values::Name};

/// How one provider's API is spoken.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DialectRules {
    /// The shape of a request's body.
    pub body: Name,
    pub errors: ErrorForm,
    /// Endpoints whose bodies or errors have another form. The first match holds.
    #[serde(default)]
    pub routes: Vec<RouteRules>,
    /// Endpoints whose WebSocket messages are understood. Other upgrades get 426.
    #[serde(default)]
    pub sockets: Vec<SocketRules>,
    /// Each camelCase key may also be written in snake_case.
    #[serde(default)]
    pub protobuf: bool,
    /// Models that reach outside with no tool in the request.
    #[serde(default)]
    pub searching_models: Vec<Glob>,
    /// The provider obeys the shapes' `pin` rules, so `search_domains` may be set.
    #[serde(default)]
    pub pins_search: bool,
    /// The path segment after which the model is named.
    pub model_after: Option<String>,
    /// The model is only the next segment, and not all that precedes the last.
    #[serde(default)]
    pub model_is_one_segment: bool,
    /// Request headers that are removed.
    #[serde(default)]
    pub strip_headers: Vec<String>,
    /// The only `NAME=VALUE` pairs that a query may hold.
    pub only_query: Option<Vec<Glob>>,
    /// Endpoints that take a POST and spend no tokens. Budgets leave them out.
    #[serde(default)]
    pub free: Vec<Endpoint>,
    /// A request with one of these header values exists only for its server tool, so is refused, not stripped.
    #[serde(default)]
    pub refuse_stripping: BTreeMap<String, String>,
    #[serde(default)]
    pub usage: Vec<UsageRules>,
    /// Request headers that ask for a dearer service.
    #[serde(default)]
    pub surcharges: Vec<HeaderSurchargeRules>,
    #[serde(default)]
    pub known: KnownRules,
}

/// What has been looked at and needs no rule. It changes no verdict: `make check-providers` reads it.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct KnownRules {
    /// Kinds of tool that run at the provider. They are stripped, as unknown kinds are.
    pub server_tools: Vec<Glob>,
    /// Places where a URL or a tool's description is only data.
    pub data: Vec<Glob>,
    /// Fields that take any keys, and that the provider does not act on: schemas, labels and a tool's arguments.
    pub free_form: Vec<Glob>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RouteRules {
    pub endpoints: Vec<Endpoint>,
    pub body: Name,
    pub errors: Option<ErrorForm>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SocketRules {
    pub endpoints: Vec<Endpoint>,
    /// The shape of a client's message.
    pub message: Name,
    /// The types of the client's messages that begin a reply.
    pub starts: Vec<String>,
    /// The types of the client's messages that prolong one, or cause a successor with the same model.
    #[serde(default)]
    pub continues: Vec<String>,
    /// The types of the server's messages which say that such a message causes no successor.
    #[serde(default)]
    pub declines: Vec<String>,
    /// The types of the server's messages that end a reply.
    pub ends: Vec<String>,
    /// The field, in both directions, that tells apart replies which run side by side.
    pub lane: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorForm {
    Anthropic,
    Openai,
    Google,
    Aws,
    Ollama,
}

/// Where a reply reports tokens. Each list is added up; a name with a leading `-` is taken off. A later rule's count
/// replaces an earlier one's. The name `.` is the value at `at` itself.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UsageRules {
    /// Dotted paths, from the top of a reply or event, of the object that holds the counts.
    pub at: Vec<String>,
    /// The lists name headers of the reply.
    pub headers: bool,
    /// A list inside that object which, where present, holds the counts in parts.
    pub parts: Option<String>,
    pub input: Vec<String>,
    pub output: Vec<String>,
    pub cache_read: Vec<String>,
    pub cache_write: Vec<String>,
    /// All the tokens together. What it has beyond the four counts is taken for output.
    pub total: Vec<String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HeaderSurchargeRules {
    /// Its name in the `surcharges` of `[prices]`.
    pub name: String,
    pub header: String,
    /// The values that cost nothing extra.
    pub unless: Vec<String>,
}

/// The fields of a request that decide its largest cost.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CostRules {
    /// Fields that limit the output tokens of one answer.
    pub output_limit: Vec<String>,
    /// Fields that say how many answers are wanted.
    pub choices: Vec<String>,
    /// An object that meets one of these adds input that the provider has stored.
    pub stored_input: Vec<ConditionRules>,
    /// When the request asks for a dearer service, by that service's name in the `surcharges` of `[prices]`.
    pub surcharges: BTreeMap<String, ConditionRules>,
}

/// What to do with one kind of JSON object. A list stands for each of its items.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ShapeRules {
    /// Shapes whose rules apply as well.
    pub like: Vec<Name>,
    /// The shape of each field to look into; `*` is every field.
    pub fields: BTreeMap<String, Name>,
    /// Makes this a tool, which is removed unless it meets one of these.
    pub keep: Vec<ConditionRules>,
    /// An object that meets one of these is removed, like a server-side tool.
    pub remove: Vec<ConditionRules>,
    /// The fields that say what kind of tool it is; `type`, unless set.
    pub kind: Vec<String>,
    /// The fields that may hold a tool's name.
    pub name: Vec<String>,
    /// Fields to remove.
    pub strip: Vec<String>,
    /// The only fields to leave.
    pub only: Vec<String>,
    pub refuse: Vec<RefuseRules>,
    /// Fields that name a tool declared elsewhere.
    pub references: Vec<ReferenceRules>,
    /// Fields of a tool that are valid only beside another tool.
    pub dependents: Vec<DependentRules>,
    /// What else goes when stripping leaves a field empty.
    pub emptied: Vec<EmptiedRules>,
    /// Fields that name a model.
    pub models: Vec<String>,
    /// How `search_domains` holds a search tool to `$domains`.
    pub pin: Vec<RewriteRules>,
    /// How to make the provider report usage, where a budget needs it.
    pub meter: Vec<RewriteRules>,
    pub cost: CostRules,
}

/// Holds when each field matches one of its patterns and none of those that start with `!`.
///
/// `""` matches an absent or null field, `"{"` an object and `"["` a list. The field `.` is the value itself.
pub type ConditionRules = BTreeMap<String, Patterns>;

#[derive(Clone, Debug, PartialEq, Deserialize, serde::Serialize, JsonSchema)]
#[serde(untagged, expecting = "a pattern or a list of patterns")]
pub enum Patterns {
    One(String),
    Many(Vec<String>),
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RefuseRules {
    pub when: ConditionRules,
    pub reason: RefuseReason,
    /// The word for `keep_tools` that lifts this rule.
    pub name: String,
    pub why: String,
    /// The provider's code on which clients retry without the refused part. It is sent with status 400.
    pub error_code: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RefuseReason {
    ServerTool,
    RemoteContent,
    UnreadableBody,
    /// The request lets the provider pick the model. Such a rule applies only where `models` is set.
    ModelNotAllowed,
}

/// The field is removed if stripping takes a tool that it depends on, or leaves only tools that have the field.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DependentRules {
    pub field: String,
    /// The kinds or names of the tools that it depends on.
    #[serde(default)]
    pub on: Vec<Glob>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReferenceRules {
    #[serde(default)]
    pub when: ConditionRules,
    pub field: String,
    /// The reference forces the tool, so the request is refused if the tool goes.
    #[serde(default)]
    pub forces: bool,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EmptiedRules {
    pub field: String,
    #[serde(default)]
    pub when: ConditionRules,
    /// Fields that go; `.` is the whole object.
    #[serde(default)]
    pub drop: Vec<String>,
    /// If one of these holds, a tool was demanded, and the request is refused.
    #[serde(default)]
    pub forced: Vec<ConditionRules>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RewriteRules {
    pub when: ConditionRules,
    /// Fields to set, each to JSON text.
    pub set: BTreeMap<String, String>,
    #[serde(default)]
    pub drop: Vec<String>,
}
