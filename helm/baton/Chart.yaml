apiVersion: v2
name: baton
description: A disaggregated LLM serving cluster
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.28.0-0"
