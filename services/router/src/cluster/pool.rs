pub struct Pool {
    pub model: baton_wire::internal::Model,
    pub text: std::sync::Arc<super::ModelText>,
}
