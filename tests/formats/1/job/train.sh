echo '{"step": 1, "loss": 0.5}' >>"$LLMGW_PROGRESS_FILE"
echo '{"r": 8}' >"$LLMGW_OUTPUT_DIR/adapter_config.json"
echo trained
