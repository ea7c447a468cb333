//! Makes every route also answer below `--root-path`, and at paths with stray slashes.

use axum::Router;
use axum::extract::Request;
use axum::http::Uri;
use axum::response::Redirect;
use axum::routing::get;
use tower::ServiceExt;

/// A path that is a route as it stands is never changed. `root` is empty, or starts with a slash and ends in none.
pub fn with_other_paths(routes: Router, root: &str) -> Router {
    let routes = forgiving_slashes(routes);
    if root.is_empty() {
        return routes;
    }
    let (root, page) = (root.to_owned(), format!("{root}/"));
    // The status page's links are relative, so its address has to end in a slash.
    let to_page = Router::new().fallback(get(Redirect::temporary(&page)));
    let inner = routes.clone();
    routes.fallback(async move |request: Request| match request.uri().path().strip_prefix(&root) {
        Some("") => to_page.oneshot(request).await,
        Some(rest) if rest.starts_with('/') => {
            let rest = rest.to_owned();
            inner.oneshot(at_path(request, &rest)).await
        }
        _ => inner.oneshot(request).await,
    })
}

/// Clients that join a base address and a route leave a slash too many between them, or at the end.
fn forgiving_slashes(routes: Router) -> Router {
    routes.clone().fallback(async move |request: Request| {
        let segments: Vec<_> = request.uri().path().split('/').filter(|segment| !segment.is_empty()).collect();
        let path = format!("/{}", segments.join("/"));
        routes.oneshot(at_path(request, &path)).await
    })
}

fn at_path(mut request: Request, path: &str) -> Request {
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    if let Ok(uri) = Uri::builder().path_and_query(format!("{path}{query}")).build() {
        *request.uri_mut() = uri;
    }
    request
}
