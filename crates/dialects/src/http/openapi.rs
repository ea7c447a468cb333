//! Builds the OpenAPI document from the table of routes and the types that they read and write.

use baton_request::Access;
use schemars::generate::SchemaSettings;
use schemars::{Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::route::{HttpRoute, RouteSpec};

pub fn openapi_document(routes: &[HttpRoute]) -> Value {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut requests = settings.clone().for_deserialize().into_generator();
    let mut replies = settings.for_serialize().into_generator();
    let mut paths = Map::new();
    for HttpRoute { spec: route, .. } in routes {
        for path in route.paths {
            let path = path.replace("{*", "{");
            let operation = operation(route, &path, &mut requests, &mut replies);
            let methods = paths.entry(path).or_insert_with(|| json!({}));
            for method in route.methods {
                methods[method.as_str().to_lowercase()] = operation.clone();
            }
        }
    }
    let mut schemas = replies.take_definitions(true);
    schemas.extend(requests.take_definitions(true));
    json!({
        "openapi": "3.1.0",
        "info": { "title": "Baton", "version": env!("CARGO_PKG_VERSION") },
        // The address is relative to this document, so that it also holds behind a proxy.
        "servers": [{ "url": "." }],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {
                "apiKey": { "type": "http", "scheme": "bearer", "description": "--api-key, if set" },
                "adminKey": { "type": "http", "scheme": "bearer", "description": "--admin-key, else --api-key" },
            },
        },
    })
}

fn operation(route: &RouteSpec, path: &str, requests: &mut SchemaGenerator, replies: &mut SchemaGenerator) -> Value {
    let error = json!({ "application/json": { "schema": (route.error)(replies) } });
    let parameters = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
    let parameter = |name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } });
    let mut operation = json!({
        "summary": route.summary,
        "parameters": parameters.map(parameter).collect::<Value>(),
        "security": match route.access {
            Access::Open => json!([]),
            Access::Client => json!([{ "apiKey": [] }]),
            Access::Admin => json!([{ "adminKey": [] }]),
        },
        "responses": { "200": { "description": "Success" }, "default": { "description": "An error", "content": error } },
    });
    if !route.request.is_empty() {
        let groups: Vec<Schema> = route.request.iter().map(|describe| describe(requests)).collect();
        let content = json!({ "application/json": { "schema": { "allOf": groups } } });
        operation["requestBody"] = json!({ "required": true, "content": content });
    }
    if let Some(describe) = route.reply {
        let content = &mut operation["responses"]["200"]["content"];
        content["application/json"] = json!({ "schema": describe(replies) });
        if route.may_stream {
            let events = "With `stream`: the named events of the API, if it has those. Otherwise a `data:` event with \
                          such an object for each token, then `data: [DONE]`.";
            content["text/event-stream"] = json!({ "schema": { "type": "string", "description": events } });
        }
    }
    operation
}
