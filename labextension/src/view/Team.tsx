/** A worker team's outcome. Each worker's position is displayed unchanged. */
import type { TeamState } from '../model/contracts.ts';
import { Badge, Notice, ScrollRegion, Section } from './components.tsx';
import { sanitizeText, stringifyValue } from './format.ts';

export function TeamView({ team }: { team: TeamState }) {
  const workers = [...new Set(team.conflict_matrix.flatMap(row => Object.keys(row.positions)))];
  return (
    <>
      <div class="os-actions">
        {team.barrier && <Badge status={team.barrier} label={`barrier ${team.barrier}`} />}
        {team.verdict && <Badge status={team.verdict} label={`review ${team.verdict}`} />}
      </div>
      {team.notes.map(note => (
        <Notice status="warning">{sanitizeText(note)}</Notice>
      ))}
      {team.conflict_matrix.length > 0 && (
        <Section title="Conflict matrix">
          <ScrollRegion label="Conflict matrix" variant="os-excerpt">
            <table class="os-table">
              <thead>
                <tr>
                  {['Topic', ...workers, 'Status'].map(name => (
                    <th scope="col">{sanitizeText(name)}</th>
                  ))}
                </tr>
              </thead>
              <tbody>
                {team.conflict_matrix.map(({ topic, status, positions, adjudication }) => (
                  <tr>
                    <th scope="row">{sanitizeText(topic)}</th>
                    {workers.map(worker => (
                      <td>
                        {Object.hasOwn(positions, worker)
                          ? sanitizeText(stringifyValue(positions[worker]))
                          : '—'}
                      </td>
                    ))}
                    <td>
                      <Badge status={status} /> {adjudication && sanitizeText(adjudication)}
                    </td>
                  </tr>
                ))}
              </tbody>
            </table>
          </ScrollRegion>
        </Section>
      )}
      {team.gaps.length > 0 && (
        <Section title="Gaps">
          <Notice status="warning">{sanitizeText(team.gaps.join('\n'))}</Notice>
        </Section>
      )}
      {team.canonical.length > 0 && (
        <Notice status="ok">
          Wrote {sanitizeText(team.canonical.map(output => output.path).join(', '))}
        </Notice>
      )}
    </>
  );
}
