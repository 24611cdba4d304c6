-- keys: id
-- Reserves ids from the queue's counter. Input: base, count. Returns the last.
return call('INCRBY', input[1] .. 'id', input[2])
