# A simulated peer review by three agents who do not see each other's reports.
#   osorch run peer-review --topic smoking-paper -i manuscript.md
task_id: H3
topic: manuscript
orchestration_mode: review_swarm
platform_adapter: auto
workers:
  - &referee
    id: methodologist
    goal: Judge the design, the statistics, and whether the data support the causal language.
    functional_role: methodologist
    task: |
      Review the manuscript among your inputs. If there is none, stop.
      Each finding names its section, says whether it is major or minor, and says what would put it
      right. Submit the claims design_sound, analysis_sound and conclusions_supported as true or
      false, leaving out any that you cannot judge, with the passage as the evidence for each.
    stop_conditions: [evidence_provenance_missing, no_manuscript]
  - <<: *referee
    id: domain_expert
    goal: Judge what is new, how prior work is treated, and whether the results are plausible.
    functional_role: domain expert
  - <<: *referee
    id: reviewer_2
    goal: Look for other explanations, overstated claims and analyses that are missing.
    functional_role: sceptical referee
barrier_rules: {min_success_ratio: 0.6, on_failure: degrade}
merge:
  policy: controller_adjudication
  task: |
    Write the editor's letter: a recommendation, the major and the minor points with who raised
    each, and where the referees disagree. Say at its top that models wrote these reviews.
  output_artifacts:
    - research/[topic]/peer_review.md
final_review:
  task: Check that the letter is true to the referees' reports and drops no major point.
