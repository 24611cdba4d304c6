-- needs: lease
-- keys: active
-- Stores progress and log lines of deliveries that still own their job.
-- Input: base, most lines kept, reports ({id, token, progress or false, lines} each).
local base, most_lines, reports = unpack(input)

for _, report in ipairs(reports) do
  local id, token, progress, lines = unpack(report)
  if owns(base, id, token, call('GET', base .. id .. ':lock')) then
    if progress then
      call('HSET', base .. id, 'progress', progress)
      publish(base .. 'progress', '{"jobId":' .. cjson.encode(id) .. ',"progress":' .. progress .. '}')
    end
    if #lines > 0 then
      call('RPUSH', base .. id .. ':logs', unpack(lines))
      call('LTRIM', base .. id .. ':logs', -most_lines, -1)
    end
  end
end
