name: fixes
matrix:
  targets:
    - {id: scripted, commands: ['python3 "$EVALFLEET_SUITE_DIR/agent.py"']}
    - {id: idle, commands: ["echo Looks fine to me."]}
tasks:
  - id: fix-add
    timeout: 60
    workspace: {kind: temp_copy, path: repo}
    runner: {prompt: "add() gives wrong answers. Fix it."}
    verify:
      protected_files: [check.py]
      measure: ["python3 -I check.py"]
      forbid_paths: ["legacy/**"]
      assertions: [{metric: patch.files_changed, op: lte, value: 2}]
