//! The types that tools declare for their parameters. This is all that the parsers keep of the schemas.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde_json::Value;

/// The most schemas that are taken to describe one value, through references and alternatives.
const MAX_SCHEMAS_OF_VALUE: usize = 64;
/// An entry of a map takes about this much, besides its key's text.
const ENTRY_BYTES: usize = 96;

/// A set of JSON's types. The empty one stands for a value of which nothing is declared.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct ValueKinds(u8);

impl ValueKinds {
    pub const STRING: Self = Self(1);
    pub const INTEGER: Self = Self(2);
    pub const NUMBER: Self = Self(4);
    pub const BOOLEAN: Self = Self(8);
    pub const NULL: Self = Self(16);
    pub const LIST: Self = Self(32);
    pub const OBJECT: Self = Self(64);
    pub const CONTAINER: Self = Self(Self::LIST.0 | Self::OBJECT.0);
    pub const ALL_BUT_STRING: Self = Self(126);

    fn named(name: &Value) -> Self {
        let names = ["string", "integer", "number", "boolean", "null", "array", "object"];
        Self(names.iter().position(|known| name == known).map_or(0, |bit| 1 << bit))
    }

    /// The types that the value of this JSON text has.
    pub fn of_json(json: &str) -> Self {
        match json.as_bytes().first() {
            Some(b'"') => Self::STRING,
            Some(b't' | b'f') => Self::BOOLEAN,
            Some(b'n') => Self::NULL,
            Some(b'[') => Self::LIST,
            Some(b'{') => Self::OBJECT,
            _ if json.contains(['.', 'e', 'E']) => Self::NUMBER,
            _ => Self(Self::INTEGER.0 | Self::NUMBER.0),
        }
    }

    pub fn declare(self, any: Self) -> bool {
        self.0 & any.0 != 0
    }

    pub fn allow(self, any: Self) -> bool {
        self.0 == 0 || self.declare(any)
    }

    pub fn may_be_string(self) -> bool {
        self.allow(Self::STRING)
    }
}

/// It is cheap to clone.
#[derive(Debug, Clone, Default)]
pub struct ToolTypes(Arc<TypeGraph>);

#[derive(Debug, Default)]
struct TypeGraph {
    tools: BTreeMap<String, usize>,
    nodes: Vec<TypeNode>,
    bytes: usize,
}

/// One schema, whose parts are indexes of other nodes.
#[derive(Debug, Default)]
struct TypeNode {
    kinds: ValueKinds,
    members: BTreeMap<String, usize>,
    other_members: Option<usize>,
    first_items: Vec<usize>,
    other_items: Option<usize>,
    /// The schemas that describe the same value.
    same: Vec<usize>,
}

impl ToolTypes {
    /// Takes each tool's name and the schema of its parameters. The time is linear in their size.
    pub fn new<'a>(tools: impl IntoIterator<Item = (&'a str, &'a Value)>) -> Self {
        let mut graph = TypeGraph::default();
        for (name, root) in tools {
            let first = graph.nodes.len();
            graph.tools.insert(name.into(), first);
            graph.bytes += ENTRY_BYTES + name.len();
            let (mut schemas, mut indexes) = (vec![root], HashMap::from([(std::ptr::from_ref(root), first)]));
            while let Some(&schema) = schemas.get(graph.nodes.len() - first) {
                let node = TypeNode::read(schema, root, |part| {
                    *indexes.entry(std::ptr::from_ref(part)).or_insert_with(|| {
                        schemas.push(part);
                        first + schemas.len() - 1
                    })
                });
                let keys = node.members.keys().map(|key| ENTRY_BYTES + key.len());
                graph.bytes += 2 * size_of::<TypeNode>() + keys.sum::<usize>();
                graph.nodes.push(node);
            }
        }
        Self(Arc::new(graph))
    }

    /// The memory that all its clones take together.
    pub fn bytes(&self) -> usize {
        self.0.bytes
    }

    pub(crate) fn knows(&self, tool: &str) -> bool {
        self.0.tools.contains_key(tool)
    }

    pub(crate) fn of_tool(&self, tool: &str) -> DeclaredValue {
        self.place(self.0.tools.get(tool).copied().into_iter().collect())
    }

    fn place(&self, mut nodes: Vec<usize>) -> DeclaredValue {
        let mut done = 0;
        while let Some(&node) = nodes.get(done) {
            for same in self.0.nodes[node].same.iter().take(MAX_SCHEMAS_OF_VALUE) {
                if nodes.len() < MAX_SCHEMAS_OF_VALUE && !nodes.contains(same) {
                    nodes.push(*same);
                }
            }
            done += 1;
        }
        DeclaredValue { types: self.clone(), nodes }
    }
}

impl TypeNode {
    fn read<'a>(schema: &'a Value, root: &'a Value, mut index: impl FnMut(&'a Value) -> usize) -> Self {
        let list = |key: &str| schema.get(key).and_then(Value::as_array).into_iter().flatten();
        let object = |key: &str| schema.get(key).filter(|part| part.is_object());
        let named = list("type").chain(schema.get("type")).map(ValueKinds::named);
        let constants = list("enum").chain(schema.get("const")).map(|it| ValueKinds::of_json(&it.to_string()));
        let nullable = (schema["nullable"] == true).then_some(ValueKinds::NULL);
        let target = schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
        let members = schema["properties"].as_object().into_iter().flatten();
        Self {
            kinds: ValueKinds(named.chain(constants).chain(nullable).fold(0, |all, kinds| all | kinds.0)),
            members: members.map(|(key, part)| (key.clone(), index(part))).collect(),
            other_members: object("additionalProperties").map(&mut index),
            first_items: list("prefixItems").chain(list("items")).map(&mut index).collect(),
            other_items: object("items").map(&mut index),
            same: target.into_iter().chain(["anyOf", "oneOf", "allOf"].into_iter().flat_map(list)).map(index).collect(),
        }
    }
}

/// The schemas that describe one value in a call's arguments.
pub(crate) struct DeclaredValue {
    types: ToolTypes,
    nodes: Vec<usize>,
}

impl DeclaredValue {
    pub fn kinds(&self) -> ValueKinds {
        ValueKinds(self.nodes.iter().fold(0, |all, &node| all | self.types.0.nodes[node].kinds.0))
    }

    pub fn member(&self, key: &str) -> Self {
        self.part(|node| node.members.get(key).copied().or(node.other_members))
    }

    pub fn item(&self, index: usize) -> Self {
        self.part(|node| node.first_items.get(index).copied().or(node.other_items))
    }

    fn part(&self, pick: impl Fn(&TypeNode) -> Option<usize>) -> Self {
        self.types.place(self.nodes.iter().filter_map(|&node| pick(&self.types.0.nodes[node])).collect())
    }
}
