# A reproducibility review of an export, which is the folder that session.export writes.
#   osorch run reproducibility-review --topic nhefs -i nhefs-run
task_id: I8
topic: export
orchestration_mode: review_swarm
platform_adapter: auto
workers:
  - id: packaging
    goal: Check that the export is whole, and records its seeds and environments.
    functional_role: packaging check
    code: |
      import json
      import subprocess
      import sys
      from pathlib import Path

      found = sorted(Path().glob("*/manifest.json"))
      if len(found) != 1:
          raise FileNotFoundError("Hand over one export as a folder, with -i or `files`.")
      command = [sys.executable, "-m", "osorch", "verify", found[0].parent.resolve(), "--json"]
      report = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
      if "error" in report:
          raise ValueError(report["error"]["message"])
      damaged = [f"{each['path']} {each['problem']}." for each in report["faults"]]
      gaps = [f"{name} is withheld." for name in report["withheld"]]
      gaps += [
          f"{each['name']} has no recorded seed or environment."
          for each in ([] if damaged else json.loads(found[0].read_bytes())["sessions"][1:])
          if each["seed"] is None or not each["environment"]
      ]
      {
          "verdict": "BLOCK" if damaged else "REVISE" if gaps else "ACCEPT",
          "findings": damaged + gaps,
          "claims": {"files_intact": not damaged},
          "evidence": {"files_intact": f"osorch verify, on {report['checked']} files"},
      }
  - &auditor
    id: method_fidelity
    goal: Check that the code does what the plan, the tasks and the reported results say.
    functional_role: methods auditor
    task: |
      Your input is an exported run. Start from its manifest.json; each child's code is in
      notebooks/, and its files are in artifacts/. If there is no export, stop.
      Each finding names the child and the cell. Submit the claim results_reliable as true or false,
      with the cells that decide it as the evidence.
    stop_conditions: [evidence_provenance_missing, no_export]
  - <<: *auditor
    id: test_evidence
    goal: Compute the main results again from the inputs, and note what no check covers.
    functional_role: test auditor
  - <<: *auditor
    id: data_leakage
    goal: Look for outcomes among predictors, fitting on held-out rows, and choices made on results.
    functional_role: leakage auditor
barrier_rules: {min_success_ratio: 0.75, on_failure: degrade}
merge:
  policy: consensus_then_gaps
  task: Write the audit, with every finding and its source, and what must change for the run to be relied on.
  output_artifacts:
    - research/[topic]/reproducibility_audit.md
final_review:
  task: Check each finding of the audit against the export. Judge the audit, not the run that it audits.
