# Literature search and screening, split by search facet.
#   osorch run literature-search --topic "Smoking cessation and weight" -i records.csv
# Workers have no network. They search the database exports that you hand over; to search live,
# name a server from Osorch.mcp_servers under `required_mcp`.
task_id: B1
paper_type: systematic-review
topic: literature
orchestration_mode: delegated_workers
platform_adapter: auto
workers:
  - &facet
    id: population
    goal: Search from the terms for the population and the setting.
    functional_role: literature searcher and screener
    task: |
      Work on the team's topic, in the records among your inputs and on any MCP server that you
      have. If there is neither, stop: never cite from memory.
      Write your exact queries and their hit counts to queries.md. Screen every hit on its title and
      abstract, and write screened.csv with the columns id, title, decision and reason. A record's
      id is its DOI in lower case, or else its identifier in the source.
      Submit one claim a record, from its id to "include", "exclude" or "unsure", with the words
      that decided it as the evidence.
    required_mcp: []
    allowed_artifacts: [queries.md, screened.csv]
    forbidden_artifacts: ["research/**"]
    stop_conditions: [required_mcp_unavailable, evidence_provenance_missing, no_source_to_search]
  - <<: *facet
    id: exposure
    goal: Search from the terms for the intervention or exposure, and its comparators.
  - <<: *facet
    id: outcome
    goal: Search from the terms for the outcomes and how they are measured.
barrier_rules: {min_success_ratio: 0.6, on_failure: degrade}
merge:
  policy: synthesize_with_conflict_matrix
  task: |
    Write the queries of all facets, with the counts found, screened and included, to the search
    strategy. Write each record once to the results, with every worker's decision in a column of its
    own, and mark those on which they differ for a person to settle.
  output_artifacts:
    - research/[topic]/search_strategy.md
    - research/[topic]/search_results.csv
final_review:
  task: Check that every record comes from a source, that the counts add up, and that no disagreement is lost.
