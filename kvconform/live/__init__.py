"""The plug-in that runs inside an SGLang server. docs/live.md describes it."""
